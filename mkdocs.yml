site_name: leanadam
site_dir: build/site
strict: true
use_directory_urls: false
theme: {name: readthedocs, highlightjs: false, navigation_depth: 2}
extra_css: [site/style.css]
hooks: [docs/site/hooks.py]
exclude_docs: /site/*.py
not_in_nav: /source/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc:
      permalink: "#"
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # GitHub's anchors

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [core, integrations]
          options:
            allow_inspection: false  # it reads the source, and imports no torch
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            inherited_members: [__init__]
            docstring_section_style: list
            separate_signature: true
            show_overloads: false
            show_bases: false
            show_root_heading: true
            show_source: false
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}  # many go through **options

nav:
  - Overview: index.md
  - Start:
      - training.md
      - choosing.md
      - planner.md
      - recipes.md
  - Tasks:
      - checkpoints.md
      - offload.md
      - gradients.md
      - lora.md
      - rl.md
      - health.md
      - state.md
  - Other rules:
      - factored.md
      - lion.md
      - muon.md
  - Switching:
      - run.md
      - migrating.md
  - Frameworks:
      - huggingface.md
      - lightning.md
      - fairseq.md
      - deepspeed.md
      - distributed.md
  - Look-up:
      - troubleshooting.md
      - options.md
      - reference.md
      - glossary.md
      - patches.md
      - hardware.md
      - formats.md
      - benchmarks.md
  - Contributing:
      - architecture.md
      - extending.md
      - gpu.md
