# Copy this job into .gitlab-ci.yml. To compile on a service, set SHARDFORGE_SERVER and a masked SHARDFORGE_TOKEN
# among the project's CI/CD variables.
models:
  image: python:3.12
  interruptible: true
  variables:
    # In another repository than Shardforge's own: the path of a submodule, or of a clone made in before_script.
    SHARDFORGE_CHECKOUT: "."
  before_script:
    - pip install --quiet -c "$SHARDFORGE_CHECKOUT/requirements/base.txt" "$SHARDFORGE_CHECKOUT/.[cuda]"
  script:
    - shardforge build examples/shardforge.toml --output artifacts --junit shardforge.xml --label "branch=$CI_COMMIT_REF_NAME"
  artifacts:
    when: always
    paths:
      - artifacts/
    reports:
      junit: shardforge.xml
