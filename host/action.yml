name: fleetrun on the host
description: Plan the Terraform, OpenTofu or Terragrunt units that a pull request changes, and apply them after the merge.

inputs:
  token:
    description: The token for comments, reviews and the ledger.
    default: ${{ github.token }}
  directory:
    description: The folder that holds fleetrun.yaml.
    default: .
  config:
    description: A file to use in place of fleetrun.yaml, from `directory`.
    required: false
  vars:
    description: The GitHub variables that templates read as `vars`, as a JSON map such as `toJSON(vars)` gives.
    required: false
  vars-file:
    description: A file that holds that map, in place of `vars`. An input cannot be longer than 128 KiB.
    required: false
  jobs:
    description: How many units run at once.
    required: false
  step:
    description: Set by the workflow that `fleetrun workflows` writes. Without it, one job does the whole run.
    required: false
  handoff-key:
    description: The key that encrypts sensitive outputs between jobs, unsaved states and cached downloads, and seals the values in reviews.
    required: false
  app-key:
    description: The private key of the GitHub App that publishes variables.
    required: false
  timeout-minutes:
    description: When to interrupt the tool. Keep it below the job's own limit, which leaves no time to save a state.
    required: false
  job-started:
    description: When the job started, in seconds since 1970. `timeout-minutes` counts from then, or else from this step's start.
    required: false

outputs:
  result:
    description: "`no-changes`, `changes` or `failed`."
  destroys:
    description: "`true` if any plan deletes or replaces a resource."
  units:
    description: A JSON list with each selected unit's `id` and `status`.
  comment-url:
    description: The comment's address, if one was posted.

runs:
  using: node24
  main: main.mjs
