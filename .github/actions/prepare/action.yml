name: Prepare the runner
description: Python, uv, and room for vLLM, whose wheel brings several gigabytes of CUDA libraries

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      with:
        python-version: "3.11"
    - shell: bash
      run: |
        sudo rm -rf /usr/share/dotnet /usr/local/lib/android
        pip install uv
