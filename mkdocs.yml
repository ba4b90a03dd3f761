site_name: refcomm
site_description: The right answer, or an error that names the rank and your line
site_dir: build/site
strict: true
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            heading_level: 2
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - guides/hangs.md
      - guides/wrong-results.md
      - guides/slow.md
      - guides/mpi4py.md
      - guides/pytorch.md
      - guides/frameworks.md
      - guides/dumps.md
      - guides/testing.md
      - guides/cluster.md
      - guides/programs.md
      - guides/solvers.md
      - guides/gpu.md
      - guides/torch-backend.md
      - guides/commtensor.md
      - guides/other-tools.md
  - Functions:
      - reference/functions/index.md
      - reference/functions/groups.md
      - reference/functions/collectives.md
      - reference/functions/point-to-point.md
      - reference/functions/objects.md
      - reference/functions/async.md
      - reference/functions/debugging.md
      - reference/functions/errors.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/verdicts.md
      - reference/failures.md
      - reference/monitor.md
      - reference/verification.md
      - reference/timing.md
      - reference/mpi4py.md
      - reference/libraries.md
      - reference/pytorch.md
      - reference/torch-backend.md
      - reference/dumps.md
      - reference/pytest.md
      - reference/arrays.md
      - reference/commtensor.md
      - reference/gpu.md
      - reference/transports.md
      - reference/doctor.md
      - reference/records.md
      - reference/platforms.md
      - reference/performance.md
  - How it works:
      - internals/design.md
      - internals/monitor.md
      - internals/integrations.md
      - internals/extending.md
      - internals/tests.md
