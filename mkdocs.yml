# Read by Zensical.
site_name: functional_loader
site_description: A fast data loader whose whole state is a few integers
use_directory_urls: false

theme:
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

extra_css: [assets/wide.css]

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: public
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            docstring_options: { warn_missing_types: false }

nav:
  - Guide:
      - A tour: index.md
      - PyTorch: torch.md
      - JAX: jax.md
      - Images: images.md
      - Pretraining: pretraining.md
      - Fine-tuning: fine-tuning.md
      - Video, sound and robots: media.md
      - Tables, arrays and patches: tables.md
      - Long runs on many hosts: long-runs.md
  - Reference:
      - Readers: readers.md
      - API: api.md
      - Tuning: tuning.md
      - Finding faults: troubleshooting.md
  - Specifications:
      - Laws: laws.md
      - Limits: limits.md
      - Performance: performance.md
      - State and order: formats.md
      - Stored files: stored-files.md
      - Architecture: architecture.md
      - Changing the package: contributing.md
