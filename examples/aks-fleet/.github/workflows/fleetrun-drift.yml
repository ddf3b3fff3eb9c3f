# Written by `fleetrun workflows` from fleetrun.yaml. Edit that file, and run the command again.
name: "fleetrun-drift"

on:
  schedule:
    - cron: "17 5 * * 1-5"
  workflow_dispatch:

permissions: {}

# Each `prepare` job records the wave before it and assigns the next its units. They run no Terraform.
jobs:
  prepare-1:
    name: "prepare fleet"
    runs-on: ["self-hosted","linux"]
    timeout-minutes: 60
    permissions:
      contents: read
    outputs:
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
            {"name": "drift",
            "wave": 1 }

  wave-1:
    name: "fleet ${{ matrix.job }}"
    needs: [prepare-1]
    if: ${{ !cancelled() && needs.prepare-1.outputs.phase != '' }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(fromJSON(needs.prepare-1.outputs.jobs || '"[]"')) }}
    environment:
      name: "${{ needs.prepare-1.outputs.phase == 'plan' && 'fleet-stage0-plan' || '' }}"
      deployment: false
    runs-on: ["self-hosted","linux"]
    timeout-minutes: 360
    permissions:
      contents: read
      id-token: write # for signing in to the cloud
    steps:
      - id: clock
        run: echo "now=$(date +%s)" >>"$GITHUB_OUTPUT"
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          fetch-depth: 2
          persist-credentials: false
      # JSON has no line that could end this text early.
      - run: | # zizmor: ignore[template-injection]
          cat >"$RUNNER_TEMP/fleetrun-vars.json" <<'END'
          ${{ toJSON(vars) }}
          END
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
          vars-file: ${{ runner.temp }}/fleetrun-vars.json

  prepare-2:
    name: "prepare mgmt"
    needs: [prepare-1, wave-1]
    if: ${{ always() && needs.prepare-1.outputs.state != '' }}
    runs-on: ["self-hosted","linux"]
    timeout-minutes: 60
    permissions:
      contents: read
    outputs:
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
            {"name": "drift",
            "state": ${{ toJSON(needs.prepare-1.outputs.state) }},
            "wave": 2 }

  wave-2:
    name: "mgmt ${{ matrix.job }}"
    needs: [prepare-2]
    if: ${{ !cancelled() && needs.prepare-2.outputs.phase != '' }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(fromJSON(needs.prepare-2.outputs.jobs || '"[]"')) }}
    environment:
      name: "${{ needs.prepare-2.outputs.phase == 'plan' && 'fleet-mgmt-plan' || '' }}"
      deployment: false
    runs-on: ["self-hosted","linux"]
    timeout-minutes: 360
    permissions:
      contents: read
      id-token: write # for signing in to the cloud
    steps:
      - id: clock
        run: echo "now=$(date +%s)" >>"$GITHUB_OUTPUT"
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          fetch-depth: 2
          persist-credentials: false
      # JSON has no line that could end this text early.
      - run: | # zizmor: ignore[template-injection]
          cat >"$RUNNER_TEMP/fleetrun-vars.json" <<'END'
          ${{ toJSON(vars) }}
          END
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
          vars-file: ${{ runner.temp }}/fleetrun-vars.json

  prepare-3:
    name: "prepare nonprod"
    needs: [prepare-2, wave-2]
    if: ${{ always() && needs.prepare-2.outputs.state != '' }}
    runs-on: ["self-hosted","linux"]
    timeout-minutes: 60
    permissions:
      contents: read
    outputs:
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
            {"name": "drift",
            "state": ${{ toJSON(needs.prepare-2.outputs.state) }},
            "wave": 3 }

  wave-3:
    name: "nonprod ${{ matrix.job }}"
    needs: [prepare-3]
    if: ${{ !cancelled() && needs.prepare-3.outputs.phase != '' }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(fromJSON(needs.prepare-3.outputs.jobs || '"[]"')) }}
    environment:
      name: "${{ needs.prepare-3.outputs.phase == 'plan' && 'fleet-nonprod-plan' || '' }}"
      deployment: false
    runs-on: ["self-hosted","linux"]
    timeout-minutes: 360
    permissions:
      contents: read
      id-token: write # for signing in to the cloud
    steps:
      - id: clock
        run: echo "now=$(date +%s)" >>"$GITHUB_OUTPUT"
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          fetch-depth: 2
          persist-credentials: false
      # JSON has no line that could end this text early.
      - run: | # zizmor: ignore[template-injection]
          cat >"$RUNNER_TEMP/fleetrun-vars.json" <<'END'
          ${{ toJSON(vars) }}
          END
      - id: fleetrun
        uses: "OWNER/fleetrun/host@COMMIT"
        with:
          step: >-
            {"name": "wave",
            "job": ${{ toJSON(matrix.job) }},
            "state": ${{ toJSON(needs.prepare-3.outputs.state) }} }
          job-started: ${{ steps.clock.outputs.now }}
          timeout-minutes: 345
          handoff-key: ${{ secrets.FLEETRUN_HANDOFF_KEY }}
          vars-file: ${{ runner.temp }}/fleetrun-vars.json

  prepare-4:
    name: "prepare prod"
    needs: [prepare-3, wave-3]
    if: ${{ always() && needs.prepare-3.outputs.state != '' }}
    runs-on: ["self-hosted","linux"]
    timeout-minutes: 60
    permissions:
      contents: read
    outputs:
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
            {"name": "drift",
            "state": ${{ toJSON(needs.prepare-3.outputs.state) }},
            "wave": 4 }

  wave-4:
    name: "prod ${{ matrix.job }}"
    needs: [prepare-4]
    if: ${{ !cancelled() && needs.prepare-4.outputs.phase != '' }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(fromJSON(needs.prepare-4.outputs.jobs || '"[]"')) }}
    environment:
      name: "${{ needs.prepare-4.outputs.phase == 'plan' && 'fleet-prod-plan' || '' }}"
      deployment: false
    runs-on: ["self-hosted","linux"]
    timeout-minutes: 360
    permissions:
      contents: read
      id-token: write # for signing in to the cloud
    steps:
      - id: clock
        run: echo "now=$(date +%s)" >>"$GITHUB_OUTPUT"
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          fetch-depth: 2
          persist-credentials: false
      # JSON has no line that could end this text early.
      - run: | # zizmor: ignore[template-injection]
          cat >"$RUNNER_TEMP/fleetrun-vars.json" <<'END'
          ${{ toJSON(vars) }}
          END
      - id: fleetrun
        uses: "OWNER/fleetrun/host@COMMIT"
        with:
          step: >-
            {"name": "wave",
            "job": ${{ toJSON(matrix.job) }},
            "state": ${{ toJSON(needs.prepare-4.outputs.state) }} }
          job-started: ${{ steps.clock.outputs.now }}
          timeout-minutes: 345
          handoff-key: ${{ secrets.FLEETRUN_HANDOFF_KEY }}
          vars-file: ${{ runner.temp }}/fleetrun-vars.json

  prepare-5:
    name: "finish"
    needs: [prepare-4, wave-4]
    if: ${{ always() && needs.prepare-4.outputs.state != '' }}
    runs-on: ["self-hosted","linux"]
    timeout-minutes: 60
    permissions:
      contents: read
      issues: write # for the drift issue
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          fetch-depth: 2
          persist-credentials: false
      - id: fleetrun
        uses: "OWNER/fleetrun/host@COMMIT"
        with:
          step: >-
            {"name": "drift",
            "state": ${{ toJSON(needs.prepare-4.outputs.state) }},
            "wave": 5 }
