# From the project's root: conda env create -f environment.yml
# Versions are the ranges of pyproject.toml; a test keeps the two in step.
name: workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - beautifulsoup4>=4.13,<5
  - filelock>=4
  - ipywidgets>=8.1,<9
  - jupyterlab>=4.4,<5
  - matplotlib-base>=3.10,<4
  - nbclient>=0.10,<1
  - nbconvert>=7.16,<8
  - nbformat>=5.10,<6
  - numba>=0.62,<1
  - numpy>=2,<3
  - pandas>=3,<4
  - pillow>=10
  - protobuf>=5
  - psutil>=5.9
  - pyarrow>=21
  - pytorch>=2.13,<3
  - sentencepiece>=0.2,<1
  - threadpoolctl>=3.5,<4
  - tqdm>=4.66,<5
  - pip
  - pip:
      # conda-forge's builds of gguf and the Hugging Face libraries lag behind these ranges.
      - accelerate>=1.10,<2
      - anywidget>=0.11,<1
      - gguf>=0.19,<1
      - huggingface_hub>=2,<3
      - safetensors>=0.8,<1
      - tokenizers>=0.23,<1
      - transformers>=5.27,<6
      - -e .
