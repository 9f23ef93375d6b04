# The first stage writes a plan for each of the others: its settings, and digests of the code that it imports.
# A stage reruns when its plan or its data changes. docs/architecture.md has the details.
#
# `plan` sets `push` on the outputs labelled `images`: it is false while they contain your own images.
stages:
  plan:
    cmd: python -m stages.plan
    deps: [params.yaml, src/shuffletruffle, stages, networks, plugins, .gitignore]
    outs:
      - plans: {cache: false, persist: true}
      - data/.checked

  # Fails if `folder.path` is missing. It has no outputs, so the run stops before DVC deletes any.
  check_folder:
    cmd: "true"
    deps: [plans/fetch_cifar.json, "${folder.path}"]

  fetch_cifar:
    cmd: python -m stages.fetch_cifar plans/fetch_cifar.json data/raw
    deps: [plans/fetch_cifar.json, "${folder.path}"]
    params: [folder, "profiles.${profile}.data"]
    outs:
      - data/raw: {labels: [images], push: true}

  split_and_norm:
    cmd: python -m stages.split_and_norm plans/split_and_norm.json data/raw data/split
    deps: [plans/split_and_norm.json, data/raw]
    params: ["profiles.${profile}.split"]
    outs:
      - data/split: {labels: [images], push: true}

  make_shuffled_tests:
    cmd: python -m stages.make_shuffled_tests plans/make_shuffled_tests.json data/split data/shuffled
    deps: [plans/make_shuffled_tests.json, data/split]
    params: [shuffle_seed, "profiles.${profile}.patch_sizes"]
    outs:
      - data/shuffled: {labels: [images], push: true}

  # It repeats the deps of `plan`, which `-s` and `--downstream` skip. If its plan is unchanged, it reuses the stored model.
  # It depends on all of params.yaml, because the profile's entry for the model may be absent or inherited.
  train:
    foreach: ${lineup}
    do:
      cmd: python -m stages.train 'plans/train/${item}.json' data/split 'data/models/${profile}/${item}'
      deps: ["plans/train/${item}.json", data/split, params.yaml, src/shuffletruffle, stages, networks, plugins]
      params: [seed, gap_seed, gap_images, "models.${item}"]
      outs: ["data/models/${profile}/${item}"]

  evaluate:
    foreach: ${lineup}
    do:
      cmd: >-
        python -m stages.evaluate plans/evaluate.json 'data/models/${profile}/${item}' data/split data/shuffled
        'metrics/${profile}/${item}.json' 'plots/${profile}/models/${item}'
      deps: [plans/evaluate.json, "data/models/${profile}/${item}", data/split, data/shuffled]
      params: [shuffle_seed, tests]
      outs:
        - plots/${profile}/models/${item}: {labels: [images], push: true}
      metrics:
        - metrics/${profile}/${item}.json:
            cache: false

  pca:
    cmd: python -m stages.pca plans/pca.json 'data/models/${profile}' data/split data/shuffled 'plots/${profile}/pca'
    deps: [plans/pca.json, "data/models/${profile}", data/split, data/shuffled]
    params: [lineup, pca_images]
    outs:
      - plots/${profile}/pca: {labels: [images], push: true}

  # It depends on every other stage, the params and the code, so a `--downstream` run that left a stale output fails here.
  report:
    cmd: >-
      python -m stages.report plans/report.json data/split 'data/models/${profile}' 'plots/${profile}/models'
      'plots/${profile}/pca' 'plots/${profile}/report'
    deps:
      - plans/report.json
      - data/split
      - data/models/${profile}
      - plots/${profile}/models
      - plots/${profile}/pca
      - params.yaml
      - src/shuffletruffle
      - stages
      - networks
      - plugins
    outs:
      - plots/${profile}/report: {labels: [images], push: true}

plots:
  - Validation accuracy:
      template: stages/overlay.vega.json
      x: epoch
      y:
        plots/${profile}/report/curves.csv: val_acc
  - Validation loss:
      template: stages/overlay.vega.json
      x: epoch
      y:
        plots/${profile}/report/curves.csv: val_loss
  - Training loss:
      template: stages/overlay.vega.json
      x: epoch
      y:
        plots/${profile}/report/curves.csv: train_loss
  - plots/${profile}/report/comparison.png
  - plots/${profile}/pca/overview.png
