# docs/foodvision.md explains these.
seed: 0
shuffle_seed: 0
holdout: {test_share: 0.2, seed: 0}  # Only for a folder with no test/.

scratch:
  size: small  # `full` trains ViT-B/16 itself. `small` multiplies its settings by the factors below.
  small: {width: 0.25, depth: 0.25, heads: 0.25, mlp_width: 0.25}
  network: {kind: vit, token_size: 16, width: 768, depth: 12, heads: 12, mlp_width: 3072, dropout: 0.1, attention_dropout: 0}
  recipe: {optimizer: adam, epochs: 10, batch_size: 32, lr: 0.003, weight_decay: 0.3, label_smoothing: 0}

weights: timm  # Or torchvision.
head: {optimizer: adam, epochs: 10, batch_size: 32, lr: 0.001, weight_decay: 0, label_smoothing: 0}
patch_sizes: [112, 56, 16]
attention_images: 6
