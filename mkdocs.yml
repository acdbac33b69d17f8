# `make docs` writes the manual to site/. Pages have the paths that they have in the repository.
site_name: Offramp
site_description: A pluggable backend SDK for PyTorch
strict: true
# With plain file names and no web fonts, the site reads from disk, without a server or a network.
use_directory_urls: false
hooks: [docs/_site/repository.py]
watch: [README.md, core/src, plugins]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [core/src]
          options:
            allow_inspection: false
            docstring_section_style: list
            extensions:
              - docs/_site/fields.py:
                  constructors: [ChildProcess, PteWriter, RuntimeAdapter, Serializer, Value]
            filters: ["!^_", "^__(call|getitem)__$"]
            heading_level: 3
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - Start here: README.md
  - User's guide:
      - docs/guide.md
      - docs/calling.md
      - docs/models.md
      - docs/transformers.md
      - docs/methods.md
      - docs/precision.md
      - docs/quantization.md
      - docs/torchao.md
      - docs/tuning.md
      - docs/debugging.md
      - docs/deploy.md
      - docs/executorch.md
  - Backends:
      - XNNPACK: plugins/xnnpack/README.md
      - OpenVINO: plugins/openvino/README.md
      - Qualcomm QNN: plugins/qnn/README.md
      - Apple MPS: plugins/mps/README.md
      - Samsung ENN: plugins/enn/README.md
      - docs/operators.md
  - For vendors:
      - docs/tutorial.md
      - docs/sdk.md
      - docs/sdk-partitions.md
      - docs/sdk-runtime.md
      - docs/sdk-quantization.md
      - docs/conformance.md
      - "Example: ONNX Runtime": examples/offramp-onnxruntime/README.md
      - "Example: an int8 NPU": examples/offramp-int8/README.md
      - "Example: an extension": examples/offramp-extension/README.md
  - Reference:
      - docs/reference/api.md
      - docs/reference/transformers.md
      - docs/cli.md
      - docs/reference/hooks.md
      - docs/reference/sdk.md
      - docs/reference/ops.md
      - docs/reference/kernels.md
      - docs/reference/testing.md
      - docs/format.md
      - docs/stability.md
      - CHANGELOG.md
  - Background:
      - docs/performance.md
      - Running the benchmarks: benchmarks/README.md
      - docs/architecture.md
