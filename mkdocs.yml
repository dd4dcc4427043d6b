site_name: optax_sam
site_description: Sharpness-Aware Minimization and per-example gradients for JAX and Optax
use_directory_urls: false
exclude_docs: _site/
hooks: [docs/_site/mathml.py]

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - tables
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.arithmatex: {generic: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            heading_level: 2
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - index.md
  - Training with SAM:
      - getting-started.md
      - frameworks.md
      - choosing-rho.md
      - study.md
      - chains.md
      - large-batches.md
      - diagnose.md
      - writing-a-method.md
  - Studying gradients:
      - per-example.md
      - attribution.md
      - privacy.md
      - minsr.md
      - sharpness.md
      - performance.md
  - architecture.md
  - API reference:
      - api/sam.md
      - api/methods.md
      - api/parts.md
      - api/per-example.md
      - api/attribution.md
      - api/minsr.md
      - api/flax.md
      - api/keras.md
      - api/diagnostics.md
      - api/sharpness.md
