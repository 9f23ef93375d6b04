# docs/params.md explains every key, and `shuffletruffle params MODEL` prints what a model trains with.
# The layout is DVC's. An empty value is null.
profile: quick
lineup:
- plain_fc
- d_fc
- n_fc
- plain_cnn
- d_cnn
- n_cnn
- plain_attention
- d_attention
- n_attention
models:
  # A value here is used under every profile. Where it is `auto`, the profile supplies it.
  # The study's nine list every setting, because a plain `-S` changes only keys that exist.
  plain_fc:
    sized_as: plain_fc  # Whose profile rows a copy of this entry uses.
    variant: plain  # Or d or n: invariant to shuffles of the profile's d or n patches.
    network: {kind: dense, widths: auto, dropouts: [0.2, 0.2, 0.1, 0.1], 
        patch_widths: []}
    solver:  # A jigsaw solver in front of the network.
    epochs: auto
    batch_size: auto
    lr: auto
    weight_decay: 0.01
    label_smoothing: 0.1
    optimizer: adamw
    adam: {beta1: 0.9, beta2: 0.999}
    # `warmup` is a fraction of the steps, and `start` a fraction of `lr`. `end` is the last learning rate.
    schedule: {decay: cosine, warmup: 0.1, start: 0.1, end: 1e-06}
    augment:
      crop_padding: auto
      reflect: false  # Pad by reflection, not with zeros.
      flip: auto
      randaugment_ops: auto
      magnitude: 9  # RandAugment's, from 0 to 30.
      cutout: 0  # The side of the erased square, in pixels.
      mix: 0  # The probability of CutMix or MixUp.
      mixup_alpha: 0.2
      shuffle: 0  # The probability that a training image's patches are shuffled.
      shuffle_size:  # The side of those patches. By default, the profile's n.
    curriculum:  # Cheaper epochs.
    validate_every: 1  # Epochs between validations.
    mirror: false  # Average the logits of each test image and its horizontal flip.
  d_fc:
    sized_as: d_fc
    variant: d
    network: {kind: dense, widths: auto, dropouts: [0.1, 0.1, 0.1, 0.1, 0.1], 
        patch_widths: auto}
    solver:
    epochs: auto
    batch_size: auto
    lr: auto
    weight_decay: 0.01
    label_smoothing: 0
    optimizer: adamw
    adam: {beta1: 0.9, beta2: 0.999}
    schedule: {decay: cosine, warmup: 0.1, start: 0.1, end: 1e-06}
    augment:
      crop_padding: auto
      reflect: false
      flip: auto
      randaugment_ops: 0
      magnitude: 9
      cutout: 0
      mix: 0
      mixup_alpha: 0.2
      shuffle: 0
      shuffle_size:
    curriculum:
    validate_every: 1
    mirror: false
  n_fc:
    sized_as: n_fc
    variant: n
    network: {kind: dense, widths: auto, dropouts: [0.1, 0.1, 0.1, 0.1, 0.1], 
        patch_widths: auto}
    solver:
    epochs: auto
    batch_size: auto
    lr: auto
    weight_decay: 0.01
    label_smoothing: 0
    optimizer: adamw
    adam: {beta1: 0.9, beta2: 0.999}
    schedule: {decay: cosine, warmup: 0.1, start: 0.1, end: 1e-06}
    augment:
      crop_padding: auto
      reflect: false
      flip: auto
      randaugment_ops: 0
      magnitude: 9
      cutout: 0
      mix: 0
      mixup_alpha: 0.2
      shuffle: 0
      shuffle_size:
    curriculum:
    validate_every: 1
    mirror: false
  plain_cnn:
    sized_as: plain_cnn
    variant: plain
    network: {kind: conv, channels: auto, width: auto, dropout: 0.5}
    solver:
    epochs: auto
    batch_size: auto
    lr: 0.01
    weight_decay: 0
    label_smoothing: 0
    optimizer: adamw
    adam: {beta1: 0.9, beta2: 0.999}
    schedule: {decay: cosine, warmup: 0.1, start: 0.1, end: 1e-06}
    augment:
      crop_padding: auto
      reflect: false
      flip: auto
      randaugment_ops: auto
      magnitude: 9
      cutout: 0
      mix: 0
      mixup_alpha: 0.2
      shuffle: 0
      shuffle_size:
    curriculum:
    validate_every: 1
    mirror: false
  d_cnn:
    sized_as: d_cnn
    variant: d
    network: {kind: conv, channels: auto, width: auto, dropout: 0.5}
    solver:
    epochs: auto
    batch_size: auto
    lr: 0.01
    weight_decay: 0
    label_smoothing: 0
    optimizer: adamw
    adam: {beta1: 0.9, beta2: 0.999}
    schedule: {decay: cosine, warmup: 0.1, start: 0.1, end: 1e-06}
    augment:
      crop_padding: auto
      reflect: false
      flip: auto
      randaugment_ops: 0
      magnitude: 9
      cutout: 0
      mix: 0
      mixup_alpha: 0.2
      shuffle: 0
      shuffle_size:
    curriculum:
    validate_every: 1
    mirror: false
  n_cnn:
    sized_as: n_cnn
    variant: n
    network: {kind: conv, channels: auto, width: auto, dropout: 0.5}
    solver:
    epochs: auto
    batch_size: auto
    lr: 0.01
    weight_decay: 0
    label_smoothing: 0.1  # Chosen on validation accuracy.
    optimizer: adamw
    adam: {beta1: 0.9, beta2: 0.999}
    schedule: {decay: cosine, warmup: 0.1, start: 0.1, end: 1e-06}
    augment:
      crop_padding: auto
      reflect: false
      flip: auto
      randaugment_ops: 0
      magnitude: 9
      cutout: 0
      mix: 0
      mixup_alpha: 0.2
      shuffle: 0
      shuffle_size:
    curriculum:
    validate_every: 1
    mirror: false
  plain_attention:
    sized_as: plain_attention
    variant: plain
    network: {kind: vit, token_size: auto, width: auto, depth: auto, 
        attention_dropout: 0.1, heads: auto, mlp_width: auto, dropout: 0.1, 
        drop_path: 0}
    solver:
    epochs: auto
    batch_size: auto
    lr: auto
    weight_decay: 0.05
    label_smoothing: 0.1
    optimizer: adamw
    adam: {beta1: 0.9, beta2: 0.999}
    schedule: {decay: cosine, warmup: 0.1, start: 0.1, end: 1e-06}
    augment:
      crop_padding: auto
      reflect: false
      flip: auto
      randaugment_ops: auto
      magnitude: 9
      cutout: 0
      mix: 0
      mixup_alpha: 0.2
      shuffle: 0
      shuffle_size:
    curriculum:
    validate_every: 1
    mirror: false
  d_attention:
    sized_as: d_attention
    variant: d
    network: {kind: set_transformer, channels: auto, width: auto, depth: auto, 
        heads: auto, mlp_width: auto, dropout: auto, attention_dropout: auto, 
        drop_path: 0}
    solver:
    epochs: auto
    batch_size: auto
    lr: auto
    weight_decay: 0.02
    label_smoothing: 0.1
    optimizer: adamw
    adam: {beta1: 0.9, beta2: 0.999}
    schedule: {decay: cosine, warmup: 0.1, start: 0.1, end: 1e-06}
    augment:
      crop_padding: auto
      reflect: false
      flip: auto
      randaugment_ops: 0
      magnitude: 9
      cutout: 0
      mix: 0
      mixup_alpha: 0.2
      shuffle: 0
      shuffle_size:
    curriculum:
    validate_every: 1
    mirror: false
  n_attention:
    sized_as: n_attention
    variant: n
    network: {kind: set_transformer, channels: auto, width: auto, depth: auto, 
        heads: auto, mlp_width: auto, dropout: auto, attention_dropout: auto, 
        drop_path: 0}
    solver:
    epochs: auto
    batch_size: auto
    lr: auto
    weight_decay: 0.02
    label_smoothing: 0.1
    optimizer: adamw
    adam: {beta1: 0.9, beta2: 0.999}
    schedule: {decay: cosine, warmup: 0.1, start: 0.1, end: 1e-06}
    augment:
      crop_padding: auto
      reflect: false
      flip: auto
      randaugment_ops: 0
      magnitude: 9
      cutout: 0
      mix: 0
      mixup_alpha: 0.2
      shuffle: 0
      shuffle_size:
    curriculum:
    validate_every: 1
    mirror: false

  # The tuned nine. Their d and n variants reassemble the image, then classify it.
  # An entry that `extends` another takes from it the settings and profile rows that it omits.
  tuned_plain_fc:
    sized_as: tuned_plain_fc
    variant: plain
    network: {kind: mixer, token_size: auto, width: auto, depth: auto, 
        token_mlp_width: auto, mlp_width: auto, drop_path: auto}
    epochs: auto
    batch_size: auto
    lr: auto
    weight_decay: auto
    label_smoothing: 0.1
    optimizer: muon
    schedule: {decay: linear, warmup: 0.05, start: 0, end: 0}
    augment: {crop_padding: auto, reflect: true, flip: auto, mix: auto, 
        randaugment_ops: auto}
    # After the fraction `skip_after` of the epochs, each skips the fraction `skip_easy` of the images.
    curriculum: {skip_easy: auto, skip_after: 0.2}
    validate_every: auto
    mirror: auto
  tuned_d_fc:
    extends: tuned_plain_fc
    sized_as: tuned_d_fc
    variant: d
    # `repairs` counts the refinement attempts for each uncertain arrangement.
    solver: {width: auto, repairs: 1, epochs: auto, batch_size: auto, lr: 0.01, 
        weight_decay: 0.05}
  tuned_n_fc: {extends: tuned_d_fc, sized_as: tuned_n_fc, variant: n}
  tuned_plain_cnn:
    sized_as: tuned_plain_cnn
    variant: plain
    network: {kind: airbench, channels: auto, convolutions: auto}
    epochs: auto
    batch_size: auto
    lr: auto
    weight_decay: 2e-06
    label_smoothing: 0.2
    optimizer: airbench
    muon: {momentum: 0.6, steps: 3}
    schedule: {decay: linear, warmup: 0, start: 0, end: 0}
    augment: {crop_padding: auto, reflect: true, flip: auto, cutout: auto}
    # The first fraction `small` of the epochs sees images shrunk by `small_scale`.
    curriculum: {small: auto, small_scale: 0.78, skip_easy: auto, skip_after: 
        0.2}
    validate_every: auto
    mirror: auto
  tuned_d_cnn:
    extends: tuned_plain_cnn
    sized_as: tuned_d_cnn
    variant: d
    solver: {width: auto, repairs: 1, epochs: auto, batch_size: auto, lr: 0.01, 
        weight_decay: 0.05}
  tuned_n_cnn: {extends: tuned_d_cnn, sized_as: tuned_n_cnn, variant: n}
  tuned_plain_attention:
    sized_as: tuned_plain_attention
    variant: plain
    network: {kind: compact_transformer, width: auto, depth: auto, heads: auto, 
        channels: auto, mlp_width: auto, drop_path: auto, dropout: 0, 
        attention_dropout: 0}
    epochs: auto
    batch_size: auto
    lr: auto
    weight_decay: auto
    label_smoothing: 0.1
    optimizer: muon
    schedule: {decay: linear, warmup: 0.05, start: 0, end: 0}
    augment: {crop_padding: auto, reflect: true, flip: auto, mix: auto, 
        randaugment_ops: auto}
    curriculum: {skip_easy: auto, skip_after: 0.2}
    validate_every: auto
    mirror: auto
  tuned_d_attention:
    extends: tuned_plain_attention
    sized_as: tuned_d_attention
    variant: d
    solver: {width: auto, repairs: 1, epochs: auto, batch_size: auto, lr: 0.01, 
        weight_decay: 0.05}
  tuned_n_attention:
    extends: tuned_d_attention
    sized_as: tuned_n_attention
    variant: n

  # plain_cnn, trained on shuffled images.
  shuffled_cnn: {extends: plain_cnn, augment: {shuffle: 1}}

  # Invariant to shuffles of 4-pixel patches, and so to all coarser ones.
  tuned_p4_cnn:
    extends: tuned_d_cnn
    sized_as: tuned_p4_cnn
    variant: p4
    solver: {repairs: 4}

# The values for `auto` settings: in `defaults` for every model, and in a model's row for it alone.
# A profile that `extends` another lists only those that differ.
profiles:
  full:  # The study's recipe.
    data: {source: cifar10, image_size: 32}
    split: {train: 40000, validation: 10000, seed: 0}
    patch_sizes: {d: 16, n: 8}  # In pixels, for the d and n models and test sets.
    # Further perturbations: p4 shuffles 4-pixel patches.
    tests:
    - p8
    - p4
    - p2
    - p1
    defaults: {batch_size: 1024, crop_padding: 4, flip: true, skip_easy: 0, 
        randaugment_ops: 2, validate_every: 1, solver: {width: 128, epochs: 8}, 
        mirror: false}
    models:
      plain_fc: {widths: [2048, 1024, 512, 256], epochs: 200, lr: 0.0003}
      d_fc: {patch_widths: [1024, 1024, 512], widths: [512, 256], epochs: 200, 
          lr: 0.0003}
      n_fc: {patch_widths: [1024, 1024, 512], widths: [512, 256], epochs: 200, 
          lr: 0.0003}
      plain_cnn: {channels: [32, 64, 128], width: 256, epochs: 100, batch_size: 
          128}
      d_cnn: {channels: [32, 64, 128], width: 256, epochs: 100, batch_size: 128}
      n_cnn: {channels: [32, 64, 128], width: 256, epochs: 100, batch_size: 128}
      plain_attention: {token_size: 4, width: 512, depth: 8, mlp_width: 1024, 
          heads: 8, epochs: 300, lr: 0.0006}
      d_attention: {channels: 384, width: 768, depth: 10, heads: 8, 
          attention_dropout: 0.1, mlp_width: 2048, dropout: 0.1, lr: 0.0006, 
          epochs: 300}
      n_attention: {channels: 256, width: 512, depth: 8, heads: 8, dropout: 0.1, 
          mlp_width: 1024, attention_dropout: 0.1, epochs: 300, lr: 0.0006}
      tuned_plain_fc: {token_size: 4, width: 256, depth: 8, mlp_width: 512, 
          token_mlp_width: 128, drop_path: 0.1, epochs: 100, batch_size: 1000, 
          mix: 0.5, lr: 0.004, weight_decay: 0.2}
      tuned_d_fc: {solver: {batch_size: 128}}
      tuned_n_fc: {solver: {batch_size: 64}}
      tuned_plain_cnn: {channels: [128, 384, 512], convolutions: 3, epochs: 50, 
          batch_size: 1000, flip: alternate, cutout: 12, small: 0, lr: 0.2}
      tuned_d_cnn: {solver: {batch_size: 128}}
      tuned_n_cnn: {solver: {batch_size: 64}}
      tuned_p4_cnn: {solver: {batch_size: 32}}
      tuned_plain_attention: {channels: [64, 128], width: 256, depth: 6, 
          mlp_width: 512, heads: 4, drop_path: 0.1, epochs: 280, mix: 0.8, 
          batch_size: 1000, lr: 0.004, weight_decay: 0.15}
      tuned_d_attention: {solver: {batch_size: 128}}
      tuned_n_attention: {solver: {batch_size: 64}}
  quick:  # Narrower models and a few epochs, for two CPU cores.
    extends: full
    data: {source: cifar10, image_size: 32}
    split: {train: 40000, validation: 10000, seed: 0}
    patch_sizes: {d: 16, n: 8}
    tests:
    - p8
    - p4
    - p2
    - p1
    defaults: {solver: {epochs: 2}}
    models:
      plain_fc: {widths: [512, 256, 128, 64], batch_size: 256, lr: 0.0018, 
          epochs: 8}
      d_fc: {patch_widths: [256, 256, 128], widths: [128, 64], epochs: 8, 
          batch_size: 256, lr: 0.0018}
      n_fc: {patch_widths: [256, 256, 128], widths: [128, 64], epochs: 8, 
          batch_size: 256, lr: 0.0018}
      plain_cnn: {channels: [16, 32, 64], epochs: 5}
      d_cnn: {channels: [16, 32, 64], epochs: 5}
      n_cnn: {channels: [16, 32, 64], epochs: 5}
      plain_attention: {width: 64, depth: 2, heads: 2, mlp_width: 128, 
          batch_size: 128, epochs: 3, lr: 0.0024}
      d_attention: {channels: 24, width: 96, depth: 2, heads: 2, mlp_width: 256, 
          epochs: 3, batch_size: 128, lr: 0.003}
      n_attention: {channels: 16, width: 64, depth: 2, heads: 2, mlp_width: 128, 
          epochs: 3, batch_size: 128, lr: 0.003}
      tuned_plain_fc: {width: 64, depth: 4, token_mlp_width: 64, mlp_width: 128, 
          drop_path: 0, epochs: 6, batch_size: 256, crop_padding: 1, 
          randaugment_ops: 0, flip: alternate, mix: 0, skip_easy: 0.4, 
          validate_every: 2, lr: 0.012, weight_decay: 0.05}
      tuned_plain_cnn: {channels: [32, 96, 128], convolutions: 2, epochs: 17, 
          batch_size: 250, crop_padding: 2, cutout: 0, skip_easy: 0.5, 
          validate_every: 6, small: 0.55, lr: 0.24}
      tuned_plain_attention: {channels: [16, 32, 64], width: 96, depth: 2, 
          mlp_width: 192, heads: 3, drop_path: 0, epochs: 3, batch_size: 128, 
          crop_padding: 1, flip: alternate, randaugment_ops: 0, mix: 0, 
          weight_decay: 0.05, lr: 0.015}
  sprint:  # The tuned CNN at 94%.
    extends: quick
    data: {source: cifar10, image_size: 32}
    split: {train: 40000, validation: 10000, seed: 0}
    patch_sizes: {d: 16, n: 8}
    tests:
    - p4
    models:
      tuned_plain_cnn: {channels: [64, 192, 384], convolutions: 3, epochs: 36, 
          batch_size: 500, crop_padding: 3, cutout: 8, mirror: true, small: 0.5, 
          lr: 0.2}
  demo:  # Tiny models on bundled digits, with no augmentation.
    extends: full
    data: {source: digits, image_size: 32}
    split: {train: 1250, validation: 187, seed: 0}
    patch_sizes: {d: 16, n: 8}
    tests:
    - p8
    - p4
    - p2
    - p1
    defaults: {batch_size: 64, crop_padding: 0, flip: false, randaugment_ops: 0, 
        mix: 0, solver: {width: 32, epochs: 4, batch_size: 32}}
    models:
      plain_fc: {widths: [512, 256, 128, 64], epochs: 12, lr: 0.003}
      d_fc: {patch_widths: [128, 128, 64], widths: [128, 64], epochs: 12, lr: 
          0.003}
      n_fc: {patch_widths: [128, 128, 64], widths: [128, 64], epochs: 12, lr: 
          0.003}
      plain_cnn: {channels: [16, 32, 64], width: 128, epochs: 12}
      d_cnn: {channels: [16, 32, 64], width: 128, epochs: 12}
      n_cnn: {channels: [16, 32, 64], width: 128, epochs: 12}
      plain_attention: {width: 64, depth: 2, heads: 2, epochs: 12, lr: 0.0024, 
          mlp_width: 128}
      d_attention: {channels: 48, width: 96, depth: 2, heads: 2, dropout: 0, 
          mlp_width: 256, attention_dropout: 0, epochs: 15, lr: 0.0024, 
          batch_size: 32}
      n_attention: {channels: 32, width: 64, depth: 2, heads: 2, dropout: 0, 
          mlp_width: 128, attention_dropout: 0, epochs: 15, lr: 0.0024, 
          batch_size: 32}
      tuned_plain_fc: {width: 64, depth: 2, token_mlp_width: 64, mlp_width: 128, 
          epochs: 5}
      tuned_plain_cnn: {channels: [24, 48, 64], convolutions: 2, epochs: 5, 
          cutout: 0, lr: 0.24}
      tuned_plain_attention: {channels: [16, 32], width: 64, depth: 2, heads: 2, 
          mlp_width: 128, epochs: 4}
  own:  # For a few hundred images of your own, on a CPU.
    extends: full
    data: {source: folder, image_size: 64}
    split: {train: 0.8, validation: 0.2, seed: 0}
    patch_sizes: {d: 32, n: 16}
    tests:
    - p8
    - p4
    - p2
    - p1
    defaults: {batch_size: 32, solver: {epochs: 40, batch_size: 8}}
    models:
      plain_fc: {widths: [512, 256, 128, 64], epochs: 20, batch_size: 33}
      d_fc: {patch_widths: [256, 256, 128], widths: [128, 64], epochs: 20, 
          batch_size: 33}
      n_fc: {patch_widths: [256, 256, 128], widths: [128, 64], epochs: 20, 
          batch_size: 33}
      plain_cnn: {channels: [16, 32, 64], epochs: 20}
      d_cnn: {channels: [16, 32, 64], epochs: 20}
      n_cnn: {channels: [16, 32, 64], epochs: 20}
      plain_attention: {token_size: 8, width: 64, depth: 2, mlp_width: 128, 
          heads: 2, epochs: 30, batch_size: 33}
      d_attention: {channels: 24, width: 96, depth: 2, heads: 2, mlp_width: 256, 
          epochs: 30, batch_size: 33}
      n_attention: {channels: 16, width: 64, depth: 2, heads: 2, mlp_width: 128, 
          epochs: 30, batch_size: 33}
      tuned_plain_fc: {token_size: 8, width: 64, depth: 4, token_mlp_width: 64, 
          mlp_width: 128, epochs: 10}
      tuned_plain_cnn: {channels: [32, 64, 96, 128], convolutions: 2, epochs: 5, 
          lr: 0.24}
      tuned_plain_attention: {channels: [16, 32], width: 64, depth: 2, heads: 2, 
          mlp_width: 128, epochs: 28}

# Named lineups, for `--lineup`.
lineups:
  study:
  - plain_fc
  - d_fc
  - n_fc
  - plain_cnn
  - d_cnn
  - n_cnn
  - plain_attention
  - d_attention
  - n_attention
  tuned:
  - tuned_plain_fc
  - tuned_d_fc
  - tuned_n_fc
  - tuned_plain_cnn
  - tuned_d_cnn
  - tuned_n_cnn
  - tuned_plain_attention
  - tuned_d_attention
  - tuned_n_attention
  sprint:
  - tuned_plain_cnn
  - tuned_d_cnn
  - tuned_n_cnn
  - tuned_p4_cnn
  learned:
  - plain_cnn
  - shuffled_cnn
  - n_cnn
seed: 0  # Initial weights, batch order, augmentation and dropout.
shuffle_seed: 0  # The permutations of the test images.
gap_images: 1000  # Validation images on which each epoch measures the accuracy lost to shuffling.
gap_seed: 0  # Their permutations.
pca_images: 25  # Test images in the PCA figures.
tests: auto  # Perturbations beside the table's two shuffles. auto takes the profile's.
repeats: 1  # Draws of each random perturbation.
save_logits: false
save_embeddings: false

# Your own data, for the profiles whose source is `folder` or `npz`.
folder:
  path: images
  test_share: 0.2  # The fraction of each class to test on, where the data has no test split.
  seed: 0
  # For files that are ambiguous. See docs/own-data.md.
  labels:
  image_column:
  label_column:
  split_column:
  encoding:
  class_order:
