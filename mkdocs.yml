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
  - A tour: index.md
  - The basics:
      - Pipelines: pipelines.md
      - The loader: loader.md
      - Checkpoints: checkpoints.md
      - What shares a row: combining.md
  - Train on images:
      - An ImageNet recipe: imagenet.md
      - Images: images.md
  - Pretrain a language model:
      - Language models: language-models.md
      - Caching: caching.md
      - Steering a run: steering.md
  - Fine-tune:
      - Recipes: fine-tuning.md
      - Trainers: trainers.md
  - Train on other data:
      - Tables and arrays: tables-and-arrays.md
      - Patches: patches.md
      - Other formats: other-formats.md
      - Video: video.md
      - Audio: audio.md
      - Robot data: robots.md
  - Feed your framework:
      - JAX: jax.md
      - PyTorch: torch.md
      - Migrating: migrating.md
  - Read and scale:
      - Files: sources.md
      - Object stores: object-stores.md
      - Scaling: scaling.md
  - Find a fault:
      - Inspecting: inspecting.md
      - Troubleshooting: troubleshooting.md
  - Reference:
      - API: api.md
      - Laws: laws.md
      - Limits: limits.md
      - Performance: performance.md
      - Tuning: tuning.md
      - State and order: formats.md
      - Stored files: stored-files.md
      - Architecture: architecture.md
      - Changing the package: contributing.md
