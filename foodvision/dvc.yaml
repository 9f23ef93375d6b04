# A separate pipeline, so that the root's `dvc metrics`, `dvc status` and `dvc pull` ignore it. See ../dvc.yaml for plans.
stages:
  plan:
    cmd: python -m stages.plan
    deps: [params.yaml, ../src/shuffletruffle, stages]
    outs:
      - plans: {cache: false, persist: true}
      - data/.checked

  fetch:
    cmd: python -m stages.fetch plans/fetch.json data/source.json
    always_changed: true  # DVC cannot watch FOODVISION_PATH. Later stages rerun only if the images changed.
    deps: [plans/fetch.json]
    outs: [data/source.json]

  prepare:
    cmd: python -m stages.prepare plans/prepare.json data/source.json data/photographs
    deps: [plans/prepare.json, data/source.json]
    params: [weights, holdout]
    outs:
      - data/photographs: {labels: [images], push: true}

  train_scratch:
    cmd: python -m stages.train_scratch plans/train_scratch.json data/photographs data/models/scratch
    deps: [plans/train_scratch.json, data/photographs, ../src/shuffletruffle, stages]
    params: [seed, scratch, weights, holdout]
    outs: [data/models/scratch]

  train_solver:
    cmd: python -m stages.train_solver plans/train_solver.json data/photographs data/solver
    deps: [plans/train_solver.json, data/photographs]
    params: [seed, solver_steps, weights, holdout]
    outs: [data/solver]

  features:
    cmd: >-
      python -m stages.features plans/features.json data/photographs data/solver data/backbone
      data/features.safetensors data/test_embeddings.safetensors
    deps: [plans/features.json, data/photographs, data/solver]
    params: [weights, patch_sizes, shuffle_seed, attention_images]
    outs: [data/backbone, data/features.safetensors, data/test_embeddings.safetensors]

  train_head:
    cmd: >-
      python -m stages.train_head plans/train_head.json data/backbone data/features.safetensors
      data/photographs/summary.json data/models/transfer
    deps: [plans/train_head.json, data/backbone, data/features.safetensors, data/photographs, ../src/shuffletruffle, stages]
    params: [seed, head, weights, holdout]
    outs: [data/models/transfer]

  # It depends on every other stage, the params and the code, so a `--downstream` run that left a stale output fails here.
  evaluate:
    cmd: >-
      python -m stages.evaluate plans/evaluate.json data/models data/solver data/photographs
      data/test_embeddings.safetensors metrics plots
    deps:
      - plans/evaluate.json
      - data/models/scratch
      - data/models/transfer
      - data/solver
      - data/photographs
      - data/test_embeddings.safetensors
      - params.yaml
      - ../src/shuffletruffle
      - stages
    outs:
      - data/models/immune
      - plots/scratch: {labels: [images], push: true}
      - plots/transfer: {labels: [images], push: true}
      - plots/immune: {labels: [images], push: true}
    metrics:
      - metrics/scratch.json: {cache: false}
      - metrics/transfer.json: {cache: false}
      - metrics/immune.json: {cache: false}
