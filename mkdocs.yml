site_name: functional_loader
site_description: A fast data loader whose whole state is a few integers
use_directory_urls: false

theme:
  name: material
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
  - Guides:
      - Pipelines: pipelines.md
      - The loader: loader.md
      - Checkpoints: checkpoints.md
      - Language models: language-models.md
      - Steering a run: steering.md
      - Caching: caching.md
      - Scaling: scaling.md
      - Inspecting: inspecting.md
      - Troubleshooting: troubleshooting.md
  - Data:
      - Files: sources.md
      - Tables and arrays: tables-and-arrays.md
      - Other formats: other-formats.md
      - Object stores: object-stores.md
      - Images: images.md
      - An ImageNet recipe: imagenet.md
      - Video: video.md
      - Audio: audio.md
      - Robot data: robots.md
  - Frameworks:
      - JAX: jax.md
      - PyTorch: torch.md
      - Trainers: trainers.md
      - Fine-tuning: fine-tuning.md
      - Migrating: migrating.md
  - Reference:
      - API: api.md
      - Laws: laws.md
      - Formats: formats.md
      - Limits: limits.md
      - Performance: performance.md
      - Architecture: architecture.md
