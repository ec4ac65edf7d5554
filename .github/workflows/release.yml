name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  version:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: The tag must be the package's version
        run: test "$GITHUB_REF_NAME" = "v$(python3 -c 'import certbot_dns_freens as p; print(p.__version__)')"

  checks:
    needs: version
    uses: ./.github/workflows/checks.yml

  publish:
    needs: checks
    runs-on: ubuntu-24.04
    # This job can write, so it runs none of the project's code: it takes the tested packages.
    permissions:
      attestations: write
      contents: write
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - uses: actions/attest-build-provenance@v3
        with:
          subject-checksums: dist/SHA256SUMS
      - run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}

  pypi:
    needs: publish
    runs-on: ubuntu-24.04
    # Trusted publishing: PyPI has to list this workflow and this environment. No token is stored.
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: built
      - run: mkdir dist && cp built/*.whl built/*.tar.gz dist
      - uses: pypa/gh-action-pypi-publish@release/v1
