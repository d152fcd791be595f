site_name: pmam_plugin
site_description: Sound event detection from much unlabelled audio and few labels
use_directory_urls: false  # so that the pages open from disk
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/site_hooks.py]
watch: [pmam_plugin]

nav:
  - Overview: index.md
  - Installing: install.md
  - The challenge:
      - DCASE 2024: dcase.md
      - Our recipe: recipe.md
      - Methods: methods.md
      - Extending: extending.md
  - Your own recordings:
      - Tutorial: tutorial.md
      - Notebook: notebook.md
      - Labelling: labelling.md
      - The small preset: small.md
      - Birds: birds.md
      - Prediction: prediction.md
      - Reviewing: review.md
  - Reference:
      - Data: data.md
      - Training: training.md
      - Settings: settings.md
      - Scoring: scoring.md
      - Python API: api.md
      - Results: results.md
      - Speed: speed.md
      - Glossary: glossary.md
  - The project:
      - Architecture: architecture.md
      - Contributing: contributing.md
      - Changelog: changelog.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # it would come from another server
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # GitHub's anchors

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/site_hooks.py:FencedExamples]
            heading_level: 3
            members_order: source
            filters: ["!^_", "!^(engines|header|network_fingerprint|require_backbones|take|on_train_batch_end)$"]
            show_signature_annotations: true
            merge_init_into_class: true
            docstring_section_style: list
            separate_signature: true
            show_root_heading: true
            show_source: false
