# `.venv/bin/pre-commit install`, after `make install`. The hooks use the project's own tools, so they agree with CI.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types: [python]
      - id: imports
        name: imports run one way
        entry: .venv/bin/lint-imports
        language: system
        files: ^pmam_plugin/
        pass_filenames: false
      - id: settings
        name: docs/settings.md is current
        entry: make settings
        language: system
        files: ^pmam_plugin/config/
        pass_filenames: false
