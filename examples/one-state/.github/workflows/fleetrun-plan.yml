# Written by `fleetrun workflows` from fleetrun.yaml. Edit that file, and run the command again.
name: "fleetrun-plan"

on:
  pull_request:
  merge_group:

permissions: {}

# A running plan is left to finish: the next run keeps its results, and with `lock_plans` it holds a lock.
concurrency:
  group: "fleetrun-plan-${{ github.ref }}"

jobs:
  select:
    runs-on: "ubuntu-latest"
    timeout-minutes: 60
    permissions:
      actions: read # for the plans of the last run
      contents: read
    outputs:
      base: ${{ steps.fleetrun.outputs.base }}
      kept: ${{ steps.fleetrun.outputs.kept }}
      level-1: ${{ steps.fleetrun.outputs.level-1 }}
      level-2: ${{ steps.fleetrun.outputs.level-2 }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          fetch-depth: 2
          persist-credentials: false
      - id: fleetrun
        uses: "OWNER/fleetrun@COMMIT"
        with:
          step: >-
            {"name": "select" }

  plan-1:
    name: plan ${{ matrix.wave }} ${{ matrix.leg }}
    needs: [select]
    # A failed leg stops only the units that need it.
    if: ${{ !cancelled() && needs.select.result == 'success' && needs.select.outputs.level-1 != '' }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(fromJSON(needs.select.outputs.level-1 || '"[]"')) }}
    environment:
      name: ${{ matrix.environment }}
      deployment: false
    runs-on: "ubuntu-latest"
    timeout-minutes: 60
    permissions:
      contents: read
      id-token: write # for signing in to the cloud
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          fetch-depth: 2
          persist-credentials: false
      - id: fleetrun
        uses: "OWNER/fleetrun@COMMIT"
        with:
          step: >-
            {"name": "plan",
            "base": ${{ toJSON(needs.select.outputs.base) }},
            "kept": ${{ toJSON(needs.select.outputs.kept) }},
            "leg": ${{ toJSON(matrix.leg) }} }
          handoff-key: ${{ secrets.FLEETRUN_HANDOFF_KEY }}

  plan-2:
    name: plan ${{ matrix.wave }} ${{ matrix.leg }}
    needs: [select, plan-1]
    # A failed leg stops only the units that need it.
    if: ${{ !cancelled() && needs.select.result == 'success' && needs.select.outputs.level-2 != '' }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(fromJSON(needs.select.outputs.level-2 || '"[]"')) }}
    environment:
      name: ${{ matrix.environment }}
      deployment: false
    runs-on: "ubuntu-latest"
    timeout-minutes: 60
    permissions:
      contents: read
      id-token: write # for signing in to the cloud
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          fetch-depth: 2
          persist-credentials: false
      - id: fleetrun
        uses: "OWNER/fleetrun@COMMIT"
        with:
          step: >-
            {"name": "plan",
            "base": ${{ toJSON(needs.select.outputs.base) }},
            "kept": ${{ toJSON(needs.select.outputs.kept) }},
            "leg": ${{ toJSON(matrix.leg) }} }
          handoff-key: ${{ secrets.FLEETRUN_HANDOFF_KEY }}

  # Make this the one required check. It always runs, and fails unless every leg reported success.
  report:
    name: "fleetrun-plan"
    needs: [select, plan-1, plan-2]
    if: ${{ always() }}
    runs-on: "ubuntu-latest"
    timeout-minutes: 60
    permissions:
      contents: read
      pull-requests: write # for the comment
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          fetch-depth: 2
          persist-credentials: false
      - id: fleetrun
        uses: "OWNER/fleetrun@COMMIT"
        with:
          step: >-
            {"name": "report",
            "base": ${{ toJSON(needs.select.outputs.base) }},
            "kept": ${{ toJSON(needs.select.outputs.kept) }} }
