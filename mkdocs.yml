site_name: leftmod
strict: true
hooks: [docs/build.py]
exclude_docs: |
  /build.py
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, toc: {permalink: true}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
nav:
  - Home: index.md
  - Adapting a generator:
      - training.md
      - adapters.md
      - bases.md
      - diffusion.md
      - text-to-image.md
      - backbones.md
      - sharing.md
      - playing.md
      - playground.md
      - migrating.md
  - Measuring:
      - metrics.md
      - research.md
      - quality.md
      - speed.md
  - Translating:
      - funit.md
      - funit-training.md
      - funit-scores.md
  - Reference:
      - reference/leftmod.md
      - reference/funit.md
      - reference/loop.md
      - reference/settings.md
      - formats.md
      - limits.md
      - licences.md
      - changelog.md
  - Contributing:
      - architecture.md
      - development.md
