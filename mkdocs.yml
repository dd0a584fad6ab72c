site_name: hf_optim
site_description: NeurIPS 2025 optimisation methods for the Hugging Face stack
strict: true
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]
watch: [README.md, CONTRIBUTING.md, hf_optim]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  navigation_depth: 2
extra_css: [site.css]

markdown_extensions:
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/hooks.py:ConfigFields]
            filters: ["!^_"]
            inherited_members: true
            members_order: __all__
            merge_init_into_class: true
            separate_signature: true
            line_length: 100
            show_bases: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, returns_multiple_items: false, returns_named_value: false}

nav:
  - Overview: index.md
  - Choosing a method: choosing.md
  - Guides:
      - guide-dpo.md
      - guide-fusion.md
      - guide-little-memory.md
  - Trainers:
      - InfiFPO: infifpo.md
      - Fusion from prompts: fusion-pipeline.md
      - PRO: pro.md
      - Hybrid chain of thought: hybrid-cot.md
      - PaZO: pazo.md
      - MAT-Agent: mat-agent.md
      - trainers.md
  - Optimizers:
      - SARA: sara.md
      - SADL: sadl.md
      - MSAM: msam.md
      - ALTO: alto.md
      - optimizers.md
  - Tuning:
      - tuning.md
      - freeze-thaw.md
      - max-ucb.md
  - Solvers:
      - solvers.md
      - birkhoff.md
      - sip.md
      - denoiser-map.md
      - reduction.md
      - starshaped.md
      - hebbian.md
      - quantum.md
  - cooling.md
  - Shared parts:
      - commands.md
      - data.md
      - synthesis.md
      - evaluation.md
      - memory.md
      - scaling.md
      - scoring.md
  - Measurements:
      - performance.md
      - benchmarks.md
  - Reference:
      - reference/index.md
      - reference/trainers.md
      - reference/optimizers.md
      - reference/data.md
      - reference/tasks.md
      - reference/scripts.md
      - reference/tuning.md
      - reference/solvers.md
      - reference/cooling.md
      - formats.md
      - changelog.md
  - contributing.md
