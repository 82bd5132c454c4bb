name: Upstreams
description: Sets up Python, and restores the upstream releases from the cache or installs them.

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v5
      with:
        python-version: "3.12"
    # llama.cpp is compiled for the processor at hand, and runners do not all have the same one.
    - id: machine
      shell: bash
      run: |
        echo "FIXSERVE_CACHE_DIR=$HOME/.cache/fixserve" >> "$GITHUB_ENV"
        features=$(grep -m 1 flags /proc/cpuinfo || sysctl -n machdep.cpu.brand_string)
        echo "processor=$(echo "$features" | shasum | cut -c 1-12)" >> "$GITHUB_OUTPUT"
    - id: cache
      uses: actions/cache@v4
      with:
        path: |
          ~/.cache/fixserve/llama-*
          ~/.cache/fixserve/mlx-lm-*
          ~/.cache/fixserve/mlx-vlm-*
        key: >-
          upstreams-${{ runner.os }}-${{ steps.machine.outputs.processor }}-${{
          steps.python.outputs.python-version }}-${{ hashFiles('compat/fixserve_compat/installs/*.py',
          'compat/fixserve_compat/llama_server/source.py', '.github/actions/upstreams/*') }}
    - if: steps.cache.outputs.cache-hit != 'true'
      continue-on-error: true # A release that cannot be installed fails only its own tests.
      shell: bash
      run: |
        make .venv/ready
        .venv/bin/python tests/install_releases.py 0.30.7 0.31.3 0.32.2 0.4.3 0.8.6 \
          0.3.16 0.3.38 9222 '1!1.0.0'
