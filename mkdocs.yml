site_name: Warpsmith
# `make docs` copies the pages here, with the files that they link to.
docs_dir: target/pages
site_dir: target/manual
strict: true
use_directory_urls: false

theme:
  name: readthedocs

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            show_root_heading: true
            show_source: false
            show_signature_annotations: true
            merge_init_into_class: true
            filters: ["!^_", "^__call__$", "^__getitem__$"]
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }

nav:
  - README.md
  - Serving:
      - docs/install.md
      - docs/vllm.md
      - docs/sglang.md
      - docs/engines.md
      - docs/models.md
      - docs/troubleshooting.md
      - docs/variables.md
  - Kernels:
      - docs/python.md
      - docs/reference.md
      - docs/rust.md
      - docs/migrating.md
      - docs/gemm.md
      - docs/moe.md
      - docs/numerics.md
  - Your own kernels:
      - docs/tutorial.md
      - docs/templates.md
      - docs/language.md
      - docs/format-1.md
      - docs/testing.md
      - docs/emulator.md
  - Several GPUs:
      - docs/ranks.md
      - docs/nodes.md
      - docs/collectives.md
      - docs/expert-parallel.md
      - docs/high-throughput.md
      - docs/engram.md
  - Compiling:
      - docs/prewarm.md
      - docs/bundles.md
      - docs/cache.md
      - docs/service.md
      - docs/formats.md
      - docs/command.md
  - About:
      - docs/targets.md
      - docs/performance.md
      - docs/glossary.md
      - docs/architecture.md
      - docs/contributing.md
  - examples/README.md
  - CHANGELOG.md
