# Publishes the version in Cargo.toml. Its tag is on a commit of its own, in which both actions are pinned to it.
name: Release

on:
  workflow_dispatch:

permissions: {}

concurrency: release

jobs:
  build:
    strategy:
      matrix:
        include:
          - {runner: ubuntu-24.04, name: linux-x64, image: amd64}
          - {runner: ubuntu-24.04-arm, name: linux-arm64, image: arm64}
          - {runner: macos-15, name: darwin-arm64}
          - {runner: macos-15-intel, name: darwin-x64}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    permissions:
      contents: write # for the draft release
      packages: write # for the image
    needs: draft
    env:
      GH_TOKEN: ${{ github.token }}
      NAME: ${{ matrix.name }}
      TAG: ${{ needs.draft.outputs.tag }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - if: ${{ !matrix.image }}
        run: |
          rustup toolchain install 1.95 --profile minimal
          GH_TOKEN='' FLEETRUN_ACTION="$GITHUB_REPOSITORY@$TAG" cargo +1.95 build --release --locked
      # The binary must not need a newer libc than the image has.
      - if: matrix.image
        run: >-
          docker run --rm --volume "$PWD:/source" --workdir /source --env "FLEETRUN_ACTION=$GITHUB_REPOSITORY@$TAG"
          rust:1.95-bookworm cargo build --release --locked
      - run: gzip --stdout target/release/fleetrun >"fleetrun-$NAME.gz" && gh release upload --clobber "$TAG" "fleetrun-$NAME.gz"
      - if: matrix.image && !github.event.repository.private
        env:
          ARCH: ${{ matrix.image }}
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}:$TAG-$ARCH
          install -D target/release/fleetrun "$RUNNER_TEMP/built/source/target/release/fleetrun"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          docker buildx build --build-context "build=$RUNNER_TEMP/built" --provenance=false --push --tag "$image" .

  draft:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: write # for the draft release
    outputs:
      tag: ${{ steps.draft.outputs.tag }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - id: draft
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          tag=v$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
          gh release create "$tag" --draft --generate-notes --target "$GITHUB_SHA"
          echo "tag=$tag" >>"$GITHUB_OUTPUT"

  publish:
    needs: [draft, build]
    runs-on: ubuntu-latest
    timeout-minutes: 20
    permissions:
      contents: write # for the tag and the release
      packages: write # for the image
    env:
      GH_TOKEN: ${{ github.token }}
      TAG: ${{ needs.draft.outputs.tag }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - run: gh release download "$TAG" --pattern '*.gz' --dir "$RUNNER_TEMP/binaries"
      - if: github.event.repository.private
        run: scripts/pin-release "$RUNNER_TEMP/binaries"
      - if: ${{ !github.event.repository.private }}
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          docker buildx imagetools create --tag "$image:$TAG" "$image:$TAG-amd64" "$image:$TAG-arm64"
          # The runner fetches an action's image with no login, and a new package is private.
          docker logout ghcr.io
          if ! manifest=$(docker buildx imagetools inspect "$image:$TAG" --format '{{json .Manifest}}'); then
            echo "::error::The image is private. Make its package public, and run this job again."
            exit 1
          fi
          scripts/pin-release "$RUNNER_TEMP/binaries" "$image@$(jq -r .digest <<<"$manifest")" "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/$TAG"
      - run: |
          gh release upload --clobber "$TAG" "$RUNNER_TEMP/binaries/SHA256SUMS"
          git add action.yml host
          git -c user.name=fleetrun -c user.email= commit --message "Pin the actions to $TAG"
          gh auth setup-git
          git push origin "HEAD:refs/tags/$TAG"
          gh release edit "$TAG" --draft=false
          echo "Set \`github.action\` to \`$GITHUB_REPOSITORY$FOLDER@$(git rev-parse HEAD)\`." >>"$GITHUB_STEP_SUMMARY"
        env:
          FOLDER: ${{ github.event.repository.private && '/host' || '' }}
