# postBuild installs the rest. Left to pip, torch would come with gigabytes of CUDA libraries.
name: nbtensor
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch-cpu=2.13
  - pip
