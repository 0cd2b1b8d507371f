- id: msctx-check
  name: msctx check
  description: Finds the mistakes in MindFormers and msctx configs.
  entry: msctx check
  language: python
  types: [yaml]
  require_serial: true
  # pre-commit can install only a repository's root, so the light install is spelt out: no MindSpore.
  additional_dependencies: [--no-deps, charset-normalizer>=3.3, click>=8.2, packaging>=22, plotly>=6, psutil>=5.9,
    PyYAML>=6, rich>=13, narwhals, markdown-it-py, mdurl, pygments, "colorama; platform_system == 'Windows'"]
