# Written by `fleetrun workflows` from fleetrun.yaml. Edit that file, and run the command again.
name: "fleetrun-apply"

# A job that applies looks for these names among the runs that wait for a runner, and makes way.
run-name: ${{ (inputs.command == 'pause' || inputs.command == 'abort') && format('{0} {1}', inputs.command, inputs.wave) || '' }}

on:
  push:
    branches: ["main"]
  workflow_dispatch:
    inputs:
      units:
        description: Units or clusters, as globs with spaces between. If empty, all that are due
        type: string
      apply:
        description: Apply. Otherwise it only plans
        type: boolean
      target:
        description: Only these resources of the named units, with spaces between. The units stay due
        type: string
      replace:
        description: Replace these resources of the named units, with spaces between
        type: string
      accept:
        description: The id of held plans to apply
        type: string
      allow-destroy:
        description: Consent to destroying removed units and protected resources
        type: boolean
      forget:
        description: Drop the named units from the ledger, and destroy nothing
        type: boolean
      pull:
        description: A pull request on which to post the plan
        type: string
      command:
        description: Pause, resume, promote or abort
        type: choice
        options: [none, pause, resume, promote, abort]
        default: none
      wave:
        description: The wave for that command. If empty, every wave
        type: string
      change:
        description: "The change to promote alone, abort or resume: a commit, or #412"
        type: string
      reason:
        description: Why, for whoever finds the rollout like this
        type: string
      started-by:
        description: Leave this empty. It is set by the runs that fleetrun starts
        type: string

permissions: {}

# Each `prepare` job records the wave before it and assigns the next its units. They run no Terraform.
# There is no concurrency group: the assignment in the ledger is a wave's lock.
jobs:
  prepare-1:
    name: "prepare staging"
    runs-on: ["self-hosted","linux"]
    timeout-minutes: 60
    permissions:
      actions: write # for reviews and approvals, to cancel a run that waits, and to switch the wake-up on
      contents: write # for the ledger
      pull-requests: write # for the comment
    outputs:
      result: ${{ steps.fleetrun.outputs.result }}
      next: ${{ steps.fleetrun.outputs.next }}
      state: ${{ steps.fleetrun.outputs.state }}
      phase: ${{ steps.fleetrun.outputs.phase }}
      jobs: ${{ steps.fleetrun.outputs.jobs }}
      attempt: ${{ steps.fleetrun.outputs.attempt }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          fetch-depth: 2
          persist-credentials: false
      - id: fleetrun
        uses: "OWNER/fleetrun/host@COMMIT"
        with:
          step: >-
            {"name": "prepare",
            "wave": 1 }

  wave-1:
    name: "staging ${{ matrix.job }}"
    needs: [prepare-1]
    # An apply is not run again here. The job after it starts a new run for that.
    if: ${{ !cancelled() && (needs.prepare-1.outputs.phase == 'plan' || needs.prepare-1.outputs.phase == 'apply' && needs.prepare-1.outputs.attempt == github.run_attempt) }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(fromJSON(needs.prepare-1.outputs.jobs || '"[]"')) }}
    environment:
      name: "${{ needs.prepare-1.outputs.phase == 'apply' && 'staging' || '' }}"
      deployment: ${{ needs.prepare-1.outputs.phase == 'apply' }}
    runs-on: ["self-hosted","linux"]
    timeout-minutes: 360
    permissions:
      actions: read # for the approver, and for a pause that waits for a runner
      contents: read
      id-token: write # for signing in to the cloud
    steps:
      - id: clock
        run: echo "now=$(date +%s)" >>"$GITHUB_OUTPUT"
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          fetch-depth: 2
          persist-credentials: false
      - {"env":{"TAILSCALE_AUTH_KEY":"${{ secrets.TAILSCALE_AUTH_KEY }}"},"if":"contains(matrix.stacks, '[0]')","run":"sh scripts/join-network"}
      - id: fleetrun
        uses: "OWNER/fleetrun/host@COMMIT"
        with:
          step: >-
            {"name": "wave",
            "job": ${{ toJSON(matrix.job) }},
            "state": ${{ toJSON(needs.prepare-1.outputs.state) }} }
          job-started: ${{ steps.clock.outputs.now }}
          timeout-minutes: 345
          handoff-key: ${{ secrets.FLEETRUN_HANDOFF_KEY }}
        env:
          OP_SERVICE_ACCOUNT_TOKEN: "${{ needs.prepare-1.outputs.phase == 'apply' && secrets.OP_STAGING || needs.prepare-1.outputs.phase == 'plan' && secrets.OP_STAGING_READ || '' }}"

  prepare-2:
    name: "prepare prod"
    needs: [prepare-1, wave-1]
    if: ${{ always() && needs.prepare-1.outputs.state != '' }}
    runs-on: ["self-hosted","linux"]
    timeout-minutes: 60
    permissions:
      actions: write # for reviews and approvals, to cancel a run that waits, and to switch the wake-up on
      contents: write # for the ledger
      pull-requests: write # for the comment
    outputs:
      result: ${{ steps.fleetrun.outputs.result }}
      next: ${{ steps.fleetrun.outputs.next }}
      state: ${{ steps.fleetrun.outputs.state }}
      phase: ${{ steps.fleetrun.outputs.phase }}
      jobs: ${{ steps.fleetrun.outputs.jobs }}
      attempt: ${{ steps.fleetrun.outputs.attempt }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          fetch-depth: 2
          persist-credentials: false
      - id: fleetrun
        uses: "OWNER/fleetrun/host@COMMIT"
        with:
          step: >-
            {"name": "prepare",
            "state": ${{ toJSON(needs.prepare-1.outputs.state) }},
            "wave": 2 }

  wave-2:
    name: "prod ${{ matrix.job }}"
    needs: [prepare-2]
    # An apply is not run again here. The job after it starts a new run for that.
    if: ${{ !cancelled() && (needs.prepare-2.outputs.phase == 'plan' || needs.prepare-2.outputs.phase == 'apply' && needs.prepare-2.outputs.attempt == github.run_attempt) }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(fromJSON(needs.prepare-2.outputs.jobs || '"[]"')) }}
    environment:
      name: "${{ needs.prepare-2.outputs.phase == 'apply' && 'prod' || '' }}"
      deployment: ${{ needs.prepare-2.outputs.phase == 'apply' }}
    runs-on: ["self-hosted","linux"]
    timeout-minutes: 360
    permissions:
      actions: read # for the approver, and for a pause that waits for a runner
      contents: read
      id-token: write # for signing in to the cloud
    steps:
      - id: clock
        run: echo "now=$(date +%s)" >>"$GITHUB_OUTPUT"
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          fetch-depth: 2
          persist-credentials: false
      - {"env":{"TAILSCALE_AUTH_KEY":"${{ secrets.TAILSCALE_AUTH_KEY }}"},"if":"contains(matrix.stacks, '[0]')","run":"sh scripts/join-network"}
      - id: fleetrun
        uses: "OWNER/fleetrun/host@COMMIT"
        with:
          step: >-
            {"name": "wave",
            "job": ${{ toJSON(matrix.job) }},
            "state": ${{ toJSON(needs.prepare-2.outputs.state) }} }
          job-started: ${{ steps.clock.outputs.now }}
          timeout-minutes: 345
          handoff-key: ${{ secrets.FLEETRUN_HANDOFF_KEY }}
        env:
          OP_SERVICE_ACCOUNT_TOKEN: "${{ needs.prepare-2.outputs.phase == 'apply' && secrets.OP_PROD || needs.prepare-2.outputs.phase == 'plan' && secrets.OP_PROD_READ || '' }}"

  prepare-3:
    name: "finish"
    needs: [prepare-2, wave-2]
    if: ${{ always() && needs.prepare-2.outputs.state != '' }}
    runs-on: ["self-hosted","linux"]
    timeout-minutes: 60
    permissions:
      actions: write # for reviews and approvals, to cancel a run that waits, and to switch the wake-up on
      contents: write # for the ledger
      pull-requests: write # for the comment
    outputs:
      result: ${{ steps.fleetrun.outputs.result }}
      next: ${{ steps.fleetrun.outputs.next }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          fetch-depth: 2
          persist-credentials: false
      - id: fleetrun
        uses: "OWNER/fleetrun/host@COMMIT"
        with:
          step: >-
            {"name": "prepare",
            "state": ${{ toJSON(needs.prepare-2.outputs.state) }},
            "wave": 3 }

  # Starts another run if this one has left work ready, or if a `prepare` job has died.
  next:
    name: next run
    needs: [prepare-1, prepare-2, prepare-3]
    if: ${{ !cancelled() && (needs.prepare-1.outputs.next || needs.prepare-2.outputs.next || needs.prepare-3.outputs.next || needs.prepare-1.result != 'success' && needs.prepare-1.result != 'skipped' && !needs.prepare-1.outputs.result || needs.prepare-2.result != 'success' && needs.prepare-2.result != 'skipped' && !needs.prepare-2.outputs.result || needs.prepare-3.result != 'success' && needs.prepare-3.result != 'skipped' && !needs.prepare-3.outputs.result) }}
    runs-on: ["self-hosted","linux"]
    timeout-minutes: 60
    permissions:
      actions: write # for starting the run
      contents: write # for the ledger
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          fetch-depth: 2
          persist-credentials: false
      - id: fleetrun
        uses: "OWNER/fleetrun/host@COMMIT"
        with:
          step: >-
            {"name": "next",
            "next": ${{ toJSON(needs.prepare-1.outputs.next || needs.prepare-2.outputs.next || needs.prepare-3.outputs.next) }},
            "state": ${{ toJSON(needs.prepare-2.outputs.state || needs.prepare-1.outputs.state) }} }
