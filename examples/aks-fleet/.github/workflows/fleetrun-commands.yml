# Written by `fleetrun workflows` from fleetrun.yaml. Edit that file, and run the command again.
name: "fleetrun-commands"

# A job that applies looks for this name among the runs that wait for a runner, and makes way.
run-name: ${{ github.event.comment.author_association != 'NONE' && (startsWith(github.event.comment.body, '/fleetrun pause') || startsWith(github.event.comment.body, '/fleetrun abort')) && 'pause' || 'comment' }}

on:
  issue_comment:
    types: [created]

permissions: {}

jobs:
  # This checks out the default branch, never the pull request, and only starts other runs.
  obey:
    if: ${{ github.event.issue.pull_request && startsWith(github.event.comment.body, '/fleetrun') }}
    runs-on: ["self-hosted","linux"]
    timeout-minutes: 60
    permissions:
      actions: write # for starting runs
      contents: read
      issues: write # for the reaction
      pull-requests: write # likewise
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          fetch-depth: 2
          persist-credentials: false
      - id: fleetrun
        uses: "OWNER/fleetrun/host@COMMIT"
