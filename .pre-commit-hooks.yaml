- id: msctx-check
  name: msctx check
  description: Finds the mistakes in MindFormers and msctx configs.
  entry: msctx check
  language: python
  types: [yaml]
  require_serial: true
  # pre-commit can install only a repository's root, so the light install is spelt out: no MindSpore.
  additional_dependencies: [--no-deps, charset-normalizer>=3.3, click>=8.2, packaging>=22, psutil>=5.9, pygal>=3,
    PyYAML>=6, rich>=13, importlib-metadata, zipp, markdown-it-py, mdurl, pygments, "colorama; platform_system == 'Windows'"]
