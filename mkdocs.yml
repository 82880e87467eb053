site_name: semiopen
site_description: Ship an LLM on-premises with its bottom layers sealed and the rest open.
site_dir: build/site
strict: true
# Pages end in .html, so that all but the search works when the site is opened from a folder.
use_directory_urls: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

extra:
  generator: false

theme:
  name: material
  font: false # The default fonts come from another host.
  icon:
    logo: material/lock-open-variant
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
  features:
    - content.code.copy
    - navigation.footer
    - toc.follow

extra_css: [style.css]

hooks: [tools/docs_hooks.py]

plugins:
  - search
  - autorefs
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_signature_annotations: true
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            docstring_section_style: list
            filters: ["!^_", "!^[A-Z_]+$", "!^model_config$"]

markdown_extensions:
  - admonition
  - attr_list
  - def_list
  - mkdocs-click
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 4

nav:
  - Overview: index.md
  - install.md
  - concepts.md
  - Tutorials:
      - tutorials/seal-and-run.md
      - tutorials/license-a-customer.md
      - tutorials/fine-tune.md
  - For vendors:
      - vendor/packing.md
      - vendor/sources.md
      - vendor/adapters.md
      - vendor/side-files.md
      - vendor/solid.md
      - vendor/data.md
      - vendor/audit.md
      - vendor/attacks.md
      - vendor/audit-scores.md
      - vendor/hub.md
      - vendor/keys.md
      - vendor/hsm.md
      - vendor/licensing.md
      - vendor/broker.md
      - vendor/runbook.md
      - vendor/ledger.md
      - vendor/usage.md
      - vendor/image.md
      - vendor/bundle.md
      - vendor/versions.md
      - vendor/marking.md
  - For customers:
      - customer/loading.md
      - customer/verify.md
      - customer/hub.md
      - customer/enclave.md
      - customer/launch.md
      - customer/vllm.md
      - customer/serving.md
      - customer/fine-tuning.md
      - customer/heads.md
      - customer/saving.md
      - customer/output-cache.md
      - customer/versions.md
      - customer/doctor.md
      - customer/security-review.md
  - Reference:
      - reference/cli.md
      - reference/python.md
      - reference/environment.md
      - reference/errors.md
      - reference/models.md
      - reference/differences.md
      - reference/engines.md
  - Specification:
      - spec/threat-model.md
      - spec/protocol.md
      - spec/administration.md
      - spec/formats.md
      - spec/attestation.md
      - spec/measurements.md
      - spec/guest.md
  - Results:
      - results/speed.md
      - results/scale.md
      - results/solid.md
      - results/audit.md
      - results/marking.md
      - results/fine-tuning.md
      - results/families.md
      - results/vllm.md
