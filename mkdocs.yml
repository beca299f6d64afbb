site_name: ckpt
theme: readthedocs

validation:
  omitted_files: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [griffe_sphinx] # reads the `#:` comments on fields
            filters: public
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - index.md
  - Guides:
      - guides/save-and-load.md
      - guides/training.md
      - guides/pytorch.md
      - guides/trainer.md
      - guides/lightning.md
      - guides/keras.md
      - guides/jax.md
      - guides/many-ranks.md
      - guides/inspect.md
      - guides/rescue.md
      - guides/convert.md
      - guides/large-trainers.md
      - guides/other-frameworks.md
      - guides/model-folders.md
      - guides/saved-model.md
      - guides/remote-storage.md
      - guides/leave-tensorflow.md
      - guides/format-plugin.md
      - guides/filesystem-plugin.md
  - Reference:
      - reference/commands.md
      - reference/formats.md
      - reference/bundle.md
      - reference/roles.md
      - reference/guarantees.md
      - performance.md
      - reference/glossary.md
      - architecture.md
  - API:
      - reference/api/checkpoints.md
      - reference/api/tools.md
      - reference/api/training.md
      - reference/api/files.md
      - reference/api/tensorflow.md
      - reference/api/plugins.md
      - reference/api/errors.md
