name: Cut Release

on:
  workflow_dispatch:
    inputs:
      bump:
        description: What to raise if the current version is already tagged
        type: choice
        options: [patch, minor, major]
        default: patch

concurrency: release

jobs:
  release:
    if: github.ref == 'refs/heads/main'
    runs-on: ubuntu-latest
    permissions:
      contents: write
      actions: write
    env:
      GH_TOKEN: ${{ github.token }}
      BUMP: ${{ inputs.bump }}
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0
      - uses: astral-sh/setup-uv@v7
      - name: Choose the version and tag it
        run: |
          git config user.name 'github-actions[bot]'
          git config user.email '41898282+github-actions[bot]@users.noreply.github.com'
          if git show-ref --quiet --tags "v$(uv version --short)"; then
            uv version --bump "$BUMP" --no-sync
            git commit -m "Release $(uv version --short)" pyproject.toml uv.lock
          fi
          tag="v$(uv version --short)"
          git tag "$tag"
          git push --atomic origin HEAD:main "$tag"
          echo "TAG=$tag" >> "$GITHUB_ENV"
      - run: gh release create "$TAG" --verify-tag --generate-notes
      # A release made with the workflow's own token starts no other workflow, but a dispatch does.
      - run: gh workflow run publish-pypi.yml --ref "$TAG"
