site_name: qubicml
theme:
  name: readthedocs
  highlightjs: false  # which would be fetched from elsewhere
use_directory_urls: false  # so that the pages open from a folder, with no server
exclude_docs: "*.py"
validation:
  omitted_files: warn
nav:
  - index.md
  - qubic.md
  - Tutorials:
      - tutorials/first-map.md
      - tutorials/own-operator.md
      - tutorials/campaign.md
      - moon.md
      - tutorials/wmap.md
  - Maps:
      - map-making.md
      - datasets.md
      - raw-data.md
      - real-skies.md
      - detectors.md
      - atmosphere.md
      - diagnosis.md
      - spectral-imaging.md
      - calibration.md
      - scale.md
      - qubicsoft.md
  - Components and the CMB:
      - components.md
      - spectra.md
      - pipeline.md
      - cleaner.md
  - Operators and solvers:
      - operators.md
      - solvers.md
  - Look-up:
      - settings.md
      - formats.md
      - reference.md
      - glossary.md
      - results.md
  - For contributors:
      - architecture.md
      - contributing.md
