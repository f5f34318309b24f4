site_name: fp8_iree
site_dir: build/site
strict: true
theme:
  name: readthedocs
  highlightjs: false

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source

nav:
  - index.md
  - install.md
  - tutorial.md
  - How-to guides:
      - how-to/quantise-a-model.md
      - how-to/keep-accuracy.md
      - how-to/torch-compile.md
      - how-to/compile-an-export.md
      - how-to/deploy.md
      - how-to/tune.md
      - how-to/iree-compile.md
      - how-to/look-inside.md
      - how-to/add-a-pass.md
  - Reference:
      - api.md
      - torch.md
      - checkpoints.md
      - cli.md
      - programs.md
      - operands.md
      - quantisation.md
      - batches.md
      - attention.md
      - sparsity.md
      - numerics.md
      - targets.md
      - tuning.md
      - fp8-ops.md
      - formats.md
      - limits.md
      - benchmarks.md
  - Internals:
      - architecture.md
      - simulator.md
      - glossary.md
