# docs/foodvision.md explains these. An empty value is null.
seed: 0
shuffle_seed: 0
holdout:  # Only for a directory with no test/.
  test_share: 0.2
  seed: 0

# The ViT that is trained from scratch.
scratch:
  size: small  # Which of the next two lines fills `auto`. `full` is ViT-B/16 itself.
  small: {width: 192, depth: 3, heads: 3, mlp_width: 768}
  full: {width: 768, depth: 12, heads: 12, mlp_width: 3072}
  network:
    kind: vit
    token_size: 16
    width: auto
    depth: auto
    heads: auto
    mlp_width: auto
    dropout: 0.1
    attention_dropout: 0
    drop_path: 0
  recipe:
    optimizer: adam
    adam: {beta1: 0.9, beta2: 0.999}
    epochs: 10
    batch_size: 32
    lr: 0.003
    weight_decay: 0.3
    label_smoothing: 0
    schedule:
    augment:
      crop_padding: 0
      reflect: false
      flip: false
      randaugment_ops: 0
      magnitude: 9
      cutout: 0
      mix: 0
      mixup_alpha: 0.2
      shuffle: 0
      shuffle_size:

# The pretrained ViT-B/16, and the head that is trained on its features.
weights: timm  # Or torchvision.
head:
  optimizer: adam
  adam: {beta1: 0.9, beta2: 0.999}
  epochs: 10
  batch_size: 32
  lr: 0.001
  weight_decay: 0
  label_smoothing: 0
  schedule:
patch_sizes:
- 112
- 56
- 16
attention_images: 6
solver_steps: 2300  # For the solver that makes the pretrained model invariant to shuffles of its 16-pixel patches.
