site_name: onnxserve
site_dir: build/site
theme:
  name: material
  font: false # Its fonts would come from another site.
  features: [navigation.sections, navigation.footer, content.code.copy]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Guides:
      - calling.md
      - tasks.md
      - scoring.md
      - python.md
      - models.md
      - releases.md
      - pipelines.md
      - sizing.md
      - tuning.md
      - deploying.md
      - monitoring.md
      - migrating.md
  - Reference:
      - reference.md
      - model-files.md
      - api.md
      - limits.md
      - benchmarks.md
      - architecture.md
