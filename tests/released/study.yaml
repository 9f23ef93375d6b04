# docs/params.md explains every key. Each is spelled out, because `dvc exp run -S` changes only keys that exist.
profile: quick
lineup: [plain_fc, d_fc, n_fc, plain_cnn, d_cnn, n_cnn, plain_attention, d_attention, n_attention]
seed: 0  # Initial weights, batch order, augmentation and dropout.
shuffle_seed: 0  # The permutations of the shuffled images.
gap_images: 1000
pca_images: 25

folder:  # Read by profiles whose source is `folder`.
  path: images
  test_share: 0.2
  seed: 0

# `scale` multiplies the settings under `models`, by kind of network.
profiles:
  demo:
    data: {source: digits, image_size: 32}
    split: {train: 1250, validation: 187, seed: 0}
    patch_sizes: {d: 16, n: 8}
    scale:
      all: {crop_padding: 0, flip: 0, randaugment_ops: 0, cutout: 0, mix: 0}  # A mirrored digit is no digit.
      dense: {epochs: 0.06, batch_size: 0.0625, lr: 10, patch_widths: 0.125, widths: 0.25}
      conv: {epochs: 0.12, batch_size: 0.5, channels: 0.5, width: 0.5}
      vit: {epochs: 0.04, batch_size: 0.0625, lr: 4, width: 0.125, depth: 0.25, heads: 0.25, mlp_width: 0.125}
      set_transformer: {epochs: 0.05, batch_size: 0.03125, lr: 4, dropout: 0, attention_dropout: 0, channels: 0.125, width: 0.125, depth: 0.25, heads: 0.25, mlp_width: 0.125}
      mixer: {epochs: 0.05, batch_size: 0.064, width: 0.25, depth: 0.25, token_mlp_width: 0.5, mlp_width: 0.25}
      resnet: {epochs: 0.1, batch_size: 0.064, channels: 0.125}
      compact_transformer: {epochs: 0.015, batch_size: 0.064, channels: 0.25, width: 0.25, depth: 0.33, heads: 0.5, mlp_width: 0.25}
      solver: {epochs: 0.3, batch_size: 0.256, width: 0.125, beam: 0.0625}
  quick:
    data: {source: cifar10, image_size: 32}
    split: {train: 40000, validation: 10000, seed: 0}
    patch_sizes: {d: 16, n: 8}
    scale:
      dense: {epochs: 0.04, batch_size: 0.25, lr: 6, patch_widths: 0.25, widths: 0.25}
      conv: {epochs: 0.05, channels: 0.5}
      vit: {epochs: 0.01, batch_size: 0.125, lr: 4, width: 0.125, depth: 0.25, heads: 0.25, mlp_width: 0.125}
      set_transformer: {epochs: 0.01, batch_size: 0.125, lr: 5, channels: 0.0625, width: 0.125, depth: 0.25, heads: 0.25, mlp_width: 0.125}
      mixer: {epochs: 0.03, batch_size: 0.256, width: 0.25, depth: 0.5, token_mlp_width: 0.5, mlp_width: 0.25, randaugment_ops: 0, mix: 0, drop_path: 0}
      resnet: {epochs: 0.06, batch_size: 0.256, channels: 0.25, cutout: 0}
      compact_transformer: {epochs: 0.01, batch_size: 0.256, channels: 0.25, width: 0.25, depth: 0.33, heads: 0.5, mlp_width: 0.25, randaugment_ops: 0, mix: 0, drop_path: 0}
      solver: {epochs: 0.1, width: 0.125, beam: 0.125}
  full:
    data: {source: cifar10, image_size: 32}
    split: {train: 40000, validation: 10000, seed: 0}
    patch_sizes: {d: 16, n: 8}
    scale: {}
  own:  # A starting point for a few hundred images of your own, on a CPU.
    data: {source: folder, image_size: 64}
    split: {train: 0.8, validation: 0.2, seed: 0}
    patch_sizes: {d: 32, n: 16}
    scale:
      all: {epochs: 0.1, batch_size: 0.032}
      dense: {patch_widths: 0.25, widths: 0.25}
      conv: {epochs: 0.2, batch_size: 0.25, channels: 0.5}
      vit: {token_size: 2, width: 0.125, depth: 0.25, heads: 0.25, mlp_width: 0.125}
      set_transformer: {channels: 0.0625, width: 0.125, depth: 0.25, heads: 0.25, mlp_width: 0.125}
      mixer: {token_size: 2, width: 0.25, depth: 0.5, token_mlp_width: 0.5, mlp_width: 0.25}
      resnet: {channels: 0.25}
      compact_transformer: {channels: 0.25, width: 0.25, depth: 0.33, heads: 0.5, mlp_width: 0.25}
      solver: {batch_size: 0.128, width: 0.125, beam: 0.0625}

models:
  # The study's nine.
  plain_fc:
    variant: plain
    network: {kind: dense, widths: [2048, 1024, 512, 256], dropouts: [0.2, 0.2, 0.1, 0.1]}
    epochs: 200
    batch_size: 1024
    lr: 0.0003
    weight_decay: 0.01
    label_smoothing: 0.1
    optimizer: adamw
    schedule: {decay: cosine, warmup: 0.1, start: 0.1, end: 1e-06}
    augment: {crop_padding: 4, reflect: false, flip: true, randaugment_ops: 2, magnitude: 9, cutout: 0, mix: 0}
  d_fc:
    variant: d
    network: {kind: dense, patch_widths: [1024, 1024, 512], widths: [512, 256], dropouts: [0.1, 0.1, 0.1, 0.1, 0.1]}
    epochs: 200
    batch_size: 1024
    lr: 0.0003
    weight_decay: 0.01
    label_smoothing: 0
    optimizer: adamw
    schedule: {decay: cosine, warmup: 0.1, start: 0.1, end: 1e-06}
    augment: {crop_padding: 4, reflect: false, flip: true, randaugment_ops: 0, magnitude: 9, cutout: 0, mix: 0}
  n_fc:
    variant: n
    network: {kind: dense, patch_widths: [1024, 1024, 512], widths: [512, 256], dropouts: [0.1, 0.1, 0.1, 0.1, 0.1]}
    epochs: 200
    batch_size: 1024
    lr: 0.0003
    weight_decay: 0.01
    label_smoothing: 0
    optimizer: adamw
    schedule: {decay: cosine, warmup: 0.1, start: 0.1, end: 1e-06}
    augment: {crop_padding: 4, reflect: false, flip: true, randaugment_ops: 0, magnitude: 9, cutout: 0, mix: 0}
  plain_cnn:
    variant: plain
    network: {kind: conv, channels: [32, 64, 128], width: 256, dropout: 0.5}
    epochs: 100
    batch_size: 128
    lr: 0.01
    weight_decay: 0
    label_smoothing: 0
    optimizer: adamw
    schedule: {decay: cosine, warmup: 0.1, start: 0.1, end: 1e-06}
    augment: {crop_padding: 4, reflect: false, flip: true, randaugment_ops: 2, magnitude: 9, cutout: 0, mix: 0}
  d_cnn:
    variant: d
    network: {kind: conv, channels: [32, 64, 128], width: 256, dropout: 0.5}
    epochs: 100
    batch_size: 128
    lr: 0.01
    weight_decay: 0
    label_smoothing: 0
    optimizer: adamw
    schedule: {decay: cosine, warmup: 0.1, start: 0.1, end: 1e-06}
    augment: {crop_padding: 4, reflect: false, flip: true, randaugment_ops: 0, magnitude: 9, cutout: 0, mix: 0}
  n_cnn:
    variant: n
    network: {kind: conv, channels: [32, 64, 128], width: 256, dropout: 0.5}
    epochs: 100
    batch_size: 128
    lr: 0.01
    weight_decay: 0
    label_smoothing: 0
    optimizer: adamw
    schedule: {decay: cosine, warmup: 0.1, start: 0.1, end: 1e-06}
    augment: {crop_padding: 4, reflect: false, flip: true, randaugment_ops: 0, magnitude: 9, cutout: 0, mix: 0}
  plain_attention:
    variant: plain
    network: {kind: vit, token_size: 4, width: 512, depth: 8, heads: 8, mlp_width: 1024, dropout: 0.1, attention_dropout: 0.1}
    epochs: 300
    batch_size: 1024
    lr: 0.0006
    weight_decay: 0.05
    label_smoothing: 0.1
    optimizer: adamw
    schedule: {decay: cosine, warmup: 0.1, start: 0.1, end: 1e-06}
    augment: {crop_padding: 4, reflect: false, flip: true, randaugment_ops: 2, magnitude: 9, cutout: 0, mix: 0}
  d_attention:
    variant: d
    network: {kind: set_transformer, channels: 384, width: 768, depth: 10, heads: 8, mlp_width: 2048, dropout: 0.1, attention_dropout: 0.1}
    epochs: 300
    batch_size: 1024
    lr: 0.0006
    weight_decay: 0.02
    label_smoothing: 0.1
    optimizer: adamw
    schedule: {decay: cosine, warmup: 0.1, start: 0.1, end: 1e-06}
    augment: {crop_padding: 4, reflect: false, flip: true, randaugment_ops: 0, magnitude: 9, cutout: 0, mix: 0}
  n_attention:
    variant: n
    network: {kind: set_transformer, channels: 256, width: 512, depth: 8, heads: 8, mlp_width: 1024, dropout: 0.1, attention_dropout: 0.1}
    epochs: 300
    batch_size: 1024
    lr: 0.0006
    weight_decay: 0.02
    label_smoothing: 0.1
    optimizer: adamw
    schedule: {decay: cosine, warmup: 0.1, start: 0.1, end: 1e-06}
    augment: {crop_padding: 4, reflect: false, flip: true, randaugment_ops: 0, magnitude: 9, cutout: 0, mix: 0}

  # The tuned nine. Their d and n variants reassemble the image, then classify it.
  tuned_plain_fc:
    variant: plain
    network: {kind: mixer, token_size: 4, width: 256, depth: 8, token_mlp_width: 128, mlp_width: 512, drop_path: 0.1}
    epochs: 100
    batch_size: 1000
    lr: 0.004
    weight_decay: 0.2
    label_smoothing: 0.1
    optimizer: muon
    schedule: {decay: linear, warmup: 0.05, start: 0, end: 0}
    augment: {crop_padding: 4, reflect: true, flip: true, randaugment_ops: 2, magnitude: 9, cutout: 0, mix: 0.5}
  tuned_d_fc:
    variant: d
    network: {kind: mixer, token_size: 4, width: 256, depth: 8, token_mlp_width: 128, mlp_width: 512, drop_path: 0.1}
    solver: {width: 256, beam: 1024, epochs: 30, batch_size: 250, lr: 0.003, weight_decay: 0.05}
    epochs: 100
    batch_size: 1000
    lr: 0.004
    weight_decay: 0.2
    label_smoothing: 0.1
    optimizer: muon
    schedule: {decay: linear, warmup: 0.05, start: 0, end: 0}
    augment: {crop_padding: 4, reflect: true, flip: true, randaugment_ops: 2, magnitude: 9, cutout: 0, mix: 0.5}
  tuned_n_fc:
    variant: n
    network: {kind: mixer, token_size: 4, width: 256, depth: 8, token_mlp_width: 128, mlp_width: 512, drop_path: 0.1}
    solver: {width: 256, beam: 1024, epochs: 30, batch_size: 250, lr: 0.003, weight_decay: 0.05}
    epochs: 100
    batch_size: 1000
    lr: 0.004
    weight_decay: 0.2
    label_smoothing: 0.1
    optimizer: muon
    schedule: {decay: linear, warmup: 0.05, start: 0, end: 0}
    augment: {crop_padding: 4, reflect: true, flip: true, randaugment_ops: 2, magnitude: 9, cutout: 0, mix: 0.5}
  tuned_plain_cnn:
    variant: plain
    network: {kind: resnet, channels: [64, 128, 384, 512]}
    epochs: 50
    batch_size: 1000
    lr: 0.006
    weight_decay: 0.4
    label_smoothing: 0.1
    optimizer: muon
    schedule: {decay: linear, warmup: 0.05, start: 0, end: 0}
    augment: {crop_padding: 4, reflect: true, flip: true, randaugment_ops: 0, magnitude: 9, cutout: 12, mix: 0}
  tuned_d_cnn:
    variant: d
    network: {kind: resnet, channels: [64, 128, 384, 512]}
    solver: {width: 256, beam: 1024, epochs: 30, batch_size: 250, lr: 0.003, weight_decay: 0.05}
    epochs: 50
    batch_size: 1000
    lr: 0.006
    weight_decay: 0.4
    label_smoothing: 0.1
    optimizer: muon
    schedule: {decay: linear, warmup: 0.05, start: 0, end: 0}
    augment: {crop_padding: 4, reflect: true, flip: true, randaugment_ops: 0, magnitude: 9, cutout: 12, mix: 0}
  tuned_n_cnn:
    variant: n
    network: {kind: resnet, channels: [64, 128, 384, 512]}
    solver: {width: 256, beam: 1024, epochs: 30, batch_size: 250, lr: 0.003, weight_decay: 0.05}
    epochs: 50
    batch_size: 1000
    lr: 0.006
    weight_decay: 0.4
    label_smoothing: 0.1
    optimizer: muon
    schedule: {decay: linear, warmup: 0.05, start: 0, end: 0}
    augment: {crop_padding: 4, reflect: true, flip: true, randaugment_ops: 0, magnitude: 9, cutout: 12, mix: 0}
  tuned_plain_attention:
    variant: plain
    network: {kind: compact_transformer, channels: [64, 128], width: 256, depth: 6, heads: 4, mlp_width: 512, drop_path: 0.1}
    epochs: 280
    batch_size: 1000
    lr: 0.004
    weight_decay: 0.15
    label_smoothing: 0.1
    optimizer: muon
    schedule: {decay: linear, warmup: 0.05, start: 0, end: 0}
    augment: {crop_padding: 4, reflect: true, flip: true, randaugment_ops: 2, magnitude: 9, cutout: 0, mix: 0.8}
  tuned_d_attention:
    variant: d
    network: {kind: compact_transformer, channels: [64, 128], width: 256, depth: 6, heads: 4, mlp_width: 512, drop_path: 0.1}
    solver: {width: 256, beam: 1024, epochs: 30, batch_size: 250, lr: 0.003, weight_decay: 0.05}
    epochs: 280
    batch_size: 1000
    lr: 0.004
    weight_decay: 0.15
    label_smoothing: 0.1
    optimizer: muon
    schedule: {decay: linear, warmup: 0.05, start: 0, end: 0}
    augment: {crop_padding: 4, reflect: true, flip: true, randaugment_ops: 2, magnitude: 9, cutout: 0, mix: 0.8}
  tuned_n_attention:
    variant: n
    network: {kind: compact_transformer, channels: [64, 128], width: 256, depth: 6, heads: 4, mlp_width: 512, drop_path: 0.1}
    solver: {width: 256, beam: 1024, epochs: 30, batch_size: 250, lr: 0.003, weight_decay: 0.05}
    epochs: 280
    batch_size: 1000
    lr: 0.004
    weight_decay: 0.15
    label_smoothing: 0.1
    optimizer: muon
    schedule: {decay: linear, warmup: 0.05, start: 0, end: 0}
    augment: {crop_padding: 4, reflect: true, flip: true, randaugment_ops: 2, magnitude: 9, cutout: 0, mix: 0.8}
