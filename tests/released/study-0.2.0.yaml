# docs/params.md explains every key. Each is spelled out, because `dvc exp run -S` changes only keys that exist.
profile: quick
lineup: [plain_fc, d_fc, n_fc, plain_cnn, d_cnn, n_cnn, plain_attention, d_attention, n_attention]
lineups:
  study: [plain_fc, d_fc, n_fc, plain_cnn, d_cnn, n_cnn, plain_attention, d_attention, n_attention]
  tuned: [tuned_plain_fc, tuned_d_fc, tuned_n_fc, tuned_plain_cnn, tuned_d_cnn, tuned_n_cnn, tuned_plain_attention, tuned_d_attention, tuned_n_attention]
  sprint: [tuned_plain_cnn, tuned_d_cnn, tuned_n_cnn, tuned_p4_cnn]
  learned: [plain_cnn, shuffled_cnn, n_cnn]
seed: 0  # Initial weights, batch order, augmentation and dropout.
shuffle_seed: 0  # The permutations of the test images.
gap_seed: 0  # Those of the validation images on which each epoch measures what shuffling costs.
gap_images: 1000
pca_images: 25
tests: auto  # Beside the two shuffles of the table. Changing these retrains nothing.

folder:  # Read by profiles whose source is `folder`.
  path: images
  test_share: 0.2
  seed: 0

# A profile's `models` hold the values for the settings that say `auto`, and change no other.
profiles:
  demo:
    data: {source: digits, image_size: 32}
    split: {train: 1250, validation: 187, seed: 0}
    patch_sizes: {d: 16, n: 8}
    tests: [p8, p4, p2, p1]
    models:
      plain_fc: {widths: [512, 256, 128, 64], epochs: 12, batch_size: 64, lr: 0.003, crop_padding: 0, flip: false, randaugment_ops: 0}
      d_fc: {patch_widths: [128, 128, 64], widths: [128, 64], epochs: 12, batch_size: 64, lr: 0.003, crop_padding: 0, flip: false}
      n_fc: {patch_widths: [128, 128, 64], widths: [128, 64], epochs: 12, batch_size: 64, lr: 0.003, crop_padding: 0, flip: false}
      plain_cnn: {channels: [16, 32, 64], width: 128, epochs: 12, batch_size: 64, crop_padding: 0, flip: false, randaugment_ops: 0}
      d_cnn: {channels: [16, 32, 64], width: 128, epochs: 12, batch_size: 64, crop_padding: 0, flip: false}
      n_cnn: {channels: [16, 32, 64], width: 128, epochs: 12, batch_size: 64, crop_padding: 0, flip: false}
      plain_attention: {token_size: 4, width: 64, depth: 2, heads: 2, mlp_width: 128, epochs: 12, batch_size: 64, lr: 0.0024, crop_padding: 0, flip: false, randaugment_ops: 0}
      d_attention: {channels: 48, width: 96, depth: 2, heads: 2, mlp_width: 256, dropout: 0, attention_dropout: 0, epochs: 15, batch_size: 32, lr: 0.0024, crop_padding: 0, flip: false}
      n_attention: {channels: 32, width: 64, depth: 2, heads: 2, mlp_width: 128, dropout: 0, attention_dropout: 0, epochs: 15, batch_size: 32, lr: 0.0024, crop_padding: 0, flip: false}
      tuned_plain_fc: {token_size: 4, width: 64, depth: 2, token_mlp_width: 64, mlp_width: 128, drop_path: 0.1, epochs: 5, batch_size: 64, crop_padding: 0, flip: false, randaugment_ops: 0, mix: 0, skip_easy: 0, validate_every: 1, mirror: false, lr: 0.004, weight_decay: 0.2}
      tuned_d_fc: {token_size: 4, width: 64, depth: 2, token_mlp_width: 64, mlp_width: 128, drop_path: 0.1, solver: {width: 32, epochs: 4, batch_size: 32}, epochs: 5, batch_size: 64, crop_padding: 0, flip: false, randaugment_ops: 0, mix: 0, skip_easy: 0, validate_every: 1, mirror: false, lr: 0.004, weight_decay: 0.2}
      tuned_n_fc: {token_size: 4, width: 64, depth: 2, token_mlp_width: 64, mlp_width: 128, drop_path: 0.1, solver: {width: 32, epochs: 4, batch_size: 32}, epochs: 5, batch_size: 64, crop_padding: 0, flip: false, randaugment_ops: 0, mix: 0, skip_easy: 0, validate_every: 1, mirror: false, lr: 0.004, weight_decay: 0.2}
      tuned_plain_cnn: {channels: [24, 48, 64], convolutions: 2, epochs: 5, batch_size: 64, crop_padding: 0, flip: false, cutout: 0, skip_easy: 0, validate_every: 1, mirror: false, small: 0, lr: 0.24}
      tuned_d_cnn: {channels: [24, 48, 64], convolutions: 2, solver: {width: 32, epochs: 4, batch_size: 32}, epochs: 5, batch_size: 64, crop_padding: 0, flip: false, cutout: 0, skip_easy: 0, validate_every: 1, mirror: false, small: 0, lr: 0.24}
      tuned_n_cnn: {channels: [24, 48, 64], convolutions: 2, solver: {width: 32, epochs: 4, batch_size: 32}, epochs: 5, batch_size: 64, crop_padding: 0, flip: false, cutout: 0, skip_easy: 0, validate_every: 1, mirror: false, small: 0, lr: 0.24}
      tuned_p4_cnn: {channels: [24, 48, 64], convolutions: 2, solver: {width: 32, epochs: 4, batch_size: 32}, epochs: 5, batch_size: 64, crop_padding: 0, flip: false, cutout: 0, skip_easy: 0, validate_every: 1, mirror: false, small: 0, lr: 0.24}
      tuned_plain_attention: {channels: [16, 32], width: 64, depth: 2, heads: 2, mlp_width: 128, drop_path: 0.1, epochs: 4, batch_size: 64, crop_padding: 0, flip: false, randaugment_ops: 0, mix: 0, skip_easy: 0, validate_every: 1, mirror: false, lr: 0.004, weight_decay: 0.15}
      tuned_d_attention: {channels: [16, 32], width: 64, depth: 2, heads: 2, mlp_width: 128, drop_path: 0.1, solver: {width: 32, epochs: 4, batch_size: 32}, epochs: 4, batch_size: 64, crop_padding: 0, flip: false, randaugment_ops: 0, mix: 0, skip_easy: 0, validate_every: 1, mirror: false, lr: 0.004, weight_decay: 0.15}
      tuned_n_attention: {channels: [16, 32], width: 64, depth: 2, heads: 2, mlp_width: 128, drop_path: 0.1, solver: {width: 32, epochs: 4, batch_size: 32}, epochs: 4, batch_size: 64, crop_padding: 0, flip: false, randaugment_ops: 0, mix: 0, skip_easy: 0, validate_every: 1, mirror: false, lr: 0.004, weight_decay: 0.15}
  quick:
    data: {source: cifar10, image_size: 32}
    split: {train: 40000, validation: 10000, seed: 0}
    patch_sizes: {d: 16, n: 8}
    tests: [p8, p4, p2, p1]
    models:
      plain_fc: {widths: [512, 256, 128, 64], epochs: 8, batch_size: 256, lr: 0.0018, crop_padding: 4, flip: true, randaugment_ops: 2}
      d_fc: {patch_widths: [256, 256, 128], widths: [128, 64], epochs: 8, batch_size: 256, lr: 0.0018, crop_padding: 4, flip: true}
      n_fc: {patch_widths: [256, 256, 128], widths: [128, 64], epochs: 8, batch_size: 256, lr: 0.0018, crop_padding: 4, flip: true}
      plain_cnn: {channels: [16, 32, 64], width: 256, epochs: 5, batch_size: 128, crop_padding: 4, flip: true, randaugment_ops: 2}
      d_cnn: {channels: [16, 32, 64], width: 256, epochs: 5, batch_size: 128, crop_padding: 4, flip: true}
      n_cnn: {channels: [16, 32, 64], width: 256, epochs: 5, batch_size: 128, crop_padding: 4, flip: true}
      plain_attention: {token_size: 4, width: 64, depth: 2, heads: 2, mlp_width: 128, epochs: 3, batch_size: 128, lr: 0.0024, crop_padding: 4, flip: true, randaugment_ops: 2}
      d_attention: {channels: 24, width: 96, depth: 2, heads: 2, mlp_width: 256, dropout: 0.1, attention_dropout: 0.1, epochs: 3, batch_size: 128, lr: 0.003, crop_padding: 4, flip: true}
      n_attention: {channels: 16, width: 64, depth: 2, heads: 2, mlp_width: 128, dropout: 0.1, attention_dropout: 0.1, epochs: 3, batch_size: 128, lr: 0.003, crop_padding: 4, flip: true}
      tuned_plain_fc: {token_size: 4, width: 64, depth: 4, token_mlp_width: 64, mlp_width: 128, drop_path: 0, epochs: 6, batch_size: 256, crop_padding: 1, flip: alternate, randaugment_ops: 0, mix: 0, skip_easy: 0.4, validate_every: 2, mirror: false, lr: 0.012, weight_decay: 0.05}
      tuned_d_fc: {token_size: 4, width: 64, depth: 4, token_mlp_width: 64, mlp_width: 128, drop_path: 0, solver: {width: 128, epochs: 2, batch_size: 128}, epochs: 6, batch_size: 256, crop_padding: 1, flip: alternate, randaugment_ops: 0, mix: 0, skip_easy: 0.4, validate_every: 2, mirror: false, lr: 0.012, weight_decay: 0.05}
      tuned_n_fc: {token_size: 4, width: 64, depth: 4, token_mlp_width: 64, mlp_width: 128, drop_path: 0, solver: {width: 128, epochs: 2, batch_size: 64}, epochs: 6, batch_size: 256, crop_padding: 1, flip: alternate, randaugment_ops: 0, mix: 0, skip_easy: 0.4, validate_every: 2, mirror: false, lr: 0.012, weight_decay: 0.05}
      tuned_plain_cnn: {channels: [32, 96, 128], convolutions: 2, epochs: 17, batch_size: 250, crop_padding: 2, flip: alternate, cutout: 0, skip_easy: 0.5, validate_every: 6, mirror: false, small: 0.55, lr: 0.24}
      tuned_d_cnn: {channels: [32, 96, 128], convolutions: 2, solver: {width: 128, epochs: 2, batch_size: 128}, epochs: 17, batch_size: 250, crop_padding: 2, flip: alternate, cutout: 0, skip_easy: 0.5, validate_every: 6, mirror: false, small: 0.55, lr: 0.24}
      tuned_n_cnn: {channels: [32, 96, 128], convolutions: 2, solver: {width: 128, epochs: 2, batch_size: 64}, epochs: 17, batch_size: 250, crop_padding: 2, flip: alternate, cutout: 0, skip_easy: 0.5, validate_every: 6, mirror: false, small: 0.55, lr: 0.24}
      tuned_p4_cnn: {channels: [32, 96, 128], convolutions: 2, solver: {width: 128, epochs: 2, batch_size: 32}, epochs: 17, batch_size: 250, crop_padding: 2, flip: alternate, cutout: 0, skip_easy: 0.5, validate_every: 6, mirror: false, small: 0.55, lr: 0.24}
      tuned_plain_attention: {channels: [16, 32, 64], width: 96, depth: 2, heads: 3, mlp_width: 192, drop_path: 0, epochs: 3, batch_size: 128, crop_padding: 1, flip: alternate, randaugment_ops: 0, mix: 0, skip_easy: 0, validate_every: 1, mirror: false, lr: 0.015, weight_decay: 0.05}
      tuned_d_attention: {channels: [16, 32, 64], width: 96, depth: 2, heads: 3, mlp_width: 192, drop_path: 0, solver: {width: 128, epochs: 2, batch_size: 128}, epochs: 3, batch_size: 128, crop_padding: 1, flip: alternate, randaugment_ops: 0, mix: 0, skip_easy: 0, validate_every: 1, mirror: false, lr: 0.015, weight_decay: 0.05}
      tuned_n_attention: {channels: [16, 32, 64], width: 96, depth: 2, heads: 3, mlp_width: 192, drop_path: 0, solver: {width: 128, epochs: 2, batch_size: 64}, epochs: 3, batch_size: 128, crop_padding: 1, flip: alternate, randaugment_ops: 0, mix: 0, skip_easy: 0, validate_every: 1, mirror: false, lr: 0.015, weight_decay: 0.05}
  sprint:  # The tuned CNN at 94%, within reach of two CPU cores.
    sized_as: quick
    data: {source: cifar10, image_size: 32}
    split: {train: 40000, validation: 10000, seed: 0}
    patch_sizes: {d: 16, n: 8}
    tests: [p4]
    models:
      tuned_plain_cnn: {channels: [64, 192, 384], convolutions: 3, epochs: 36, batch_size: 500, crop_padding: 3, flip: alternate, cutout: 8, skip_easy: 0.5, validate_every: 6, mirror: true, small: 0.5, lr: 0.2}
      tuned_d_cnn: {channels: [64, 192, 384], convolutions: 3, solver: {width: 128, epochs: 2, batch_size: 128}, epochs: 36, batch_size: 500, crop_padding: 3, flip: alternate, cutout: 8, skip_easy: 0.5, validate_every: 6, mirror: true, small: 0.5, lr: 0.2}
      tuned_n_cnn: {channels: [64, 192, 384], convolutions: 3, solver: {width: 128, epochs: 2, batch_size: 64}, epochs: 36, batch_size: 500, crop_padding: 3, flip: alternate, cutout: 8, skip_easy: 0.5, validate_every: 6, mirror: true, small: 0.5, lr: 0.2}
      tuned_p4_cnn: {channels: [64, 192, 384], convolutions: 3, solver: {width: 128, epochs: 2, batch_size: 32}, epochs: 36, batch_size: 500, crop_padding: 3, flip: alternate, cutout: 8, skip_easy: 0.5, validate_every: 6, mirror: true, small: 0.5, lr: 0.2}
  full:
    data: {source: cifar10, image_size: 32}
    split: {train: 40000, validation: 10000, seed: 0}
    patch_sizes: {d: 16, n: 8}
    tests: [p8, p4, p2, p1]
    models:
      plain_fc: {widths: [2048, 1024, 512, 256], epochs: 200, batch_size: 1024, lr: 0.0003, crop_padding: 4, flip: true, randaugment_ops: 2}
      d_fc: {patch_widths: [1024, 1024, 512], widths: [512, 256], epochs: 200, batch_size: 1024, lr: 0.0003, crop_padding: 4, flip: true}
      n_fc: {patch_widths: [1024, 1024, 512], widths: [512, 256], epochs: 200, batch_size: 1024, lr: 0.0003, crop_padding: 4, flip: true}
      plain_cnn: {channels: [32, 64, 128], width: 256, epochs: 100, batch_size: 128, crop_padding: 4, flip: true, randaugment_ops: 2}
      d_cnn: {channels: [32, 64, 128], width: 256, epochs: 100, batch_size: 128, crop_padding: 4, flip: true}
      n_cnn: {channels: [32, 64, 128], width: 256, epochs: 100, batch_size: 128, crop_padding: 4, flip: true}
      plain_attention: {token_size: 4, width: 512, depth: 8, heads: 8, mlp_width: 1024, epochs: 300, batch_size: 1024, lr: 0.0006, crop_padding: 4, flip: true, randaugment_ops: 2}
      d_attention: {channels: 384, width: 768, depth: 10, heads: 8, mlp_width: 2048, dropout: 0.1, attention_dropout: 0.1, epochs: 300, batch_size: 1024, lr: 0.0006, crop_padding: 4, flip: true}
      n_attention: {channels: 256, width: 512, depth: 8, heads: 8, mlp_width: 1024, dropout: 0.1, attention_dropout: 0.1, epochs: 300, batch_size: 1024, lr: 0.0006, crop_padding: 4, flip: true}
      tuned_plain_fc: {token_size: 4, width: 256, depth: 8, token_mlp_width: 128, mlp_width: 512, drop_path: 0.1, epochs: 100, batch_size: 1000, crop_padding: 4, flip: true, randaugment_ops: 2, mix: 0.5, skip_easy: 0, validate_every: 1, mirror: false, lr: 0.004, weight_decay: 0.2}
      tuned_d_fc: {token_size: 4, width: 256, depth: 8, token_mlp_width: 128, mlp_width: 512, drop_path: 0.1, solver: {width: 128, epochs: 8, batch_size: 128}, epochs: 100, batch_size: 1000, crop_padding: 4, flip: true, randaugment_ops: 2, mix: 0.5, skip_easy: 0, validate_every: 1, mirror: false, lr: 0.004, weight_decay: 0.2}
      tuned_n_fc: {token_size: 4, width: 256, depth: 8, token_mlp_width: 128, mlp_width: 512, drop_path: 0.1, solver: {width: 128, epochs: 8, batch_size: 64}, epochs: 100, batch_size: 1000, crop_padding: 4, flip: true, randaugment_ops: 2, mix: 0.5, skip_easy: 0, validate_every: 1, mirror: false, lr: 0.004, weight_decay: 0.2}
      tuned_plain_cnn: {channels: [128, 384, 512], convolutions: 3, epochs: 50, batch_size: 1000, crop_padding: 4, flip: alternate, cutout: 12, skip_easy: 0, validate_every: 1, mirror: false, small: 0, lr: 0.2}
      tuned_d_cnn: {channels: [128, 384, 512], convolutions: 3, solver: {width: 128, epochs: 8, batch_size: 128}, epochs: 50, batch_size: 1000, crop_padding: 4, flip: alternate, cutout: 12, skip_easy: 0, validate_every: 1, mirror: false, small: 0, lr: 0.2}
      tuned_n_cnn: {channels: [128, 384, 512], convolutions: 3, solver: {width: 128, epochs: 8, batch_size: 64}, epochs: 50, batch_size: 1000, crop_padding: 4, flip: alternate, cutout: 12, skip_easy: 0, validate_every: 1, mirror: false, small: 0, lr: 0.2}
      tuned_p4_cnn: {channels: [128, 384, 512], convolutions: 3, solver: {width: 128, epochs: 8, batch_size: 32}, epochs: 50, batch_size: 1000, crop_padding: 4, flip: alternate, cutout: 12, skip_easy: 0, validate_every: 1, mirror: false, small: 0, lr: 0.2}
      tuned_plain_attention: {channels: [64, 128], width: 256, depth: 6, heads: 4, mlp_width: 512, drop_path: 0.1, epochs: 280, batch_size: 1000, crop_padding: 4, flip: true, randaugment_ops: 2, mix: 0.8, skip_easy: 0, validate_every: 1, mirror: false, lr: 0.004, weight_decay: 0.15}
      tuned_d_attention: {channels: [64, 128], width: 256, depth: 6, heads: 4, mlp_width: 512, drop_path: 0.1, solver: {width: 128, epochs: 8, batch_size: 128}, epochs: 280, batch_size: 1000, crop_padding: 4, flip: true, randaugment_ops: 2, mix: 0.8, skip_easy: 0, validate_every: 1, mirror: false, lr: 0.004, weight_decay: 0.15}
      tuned_n_attention: {channels: [64, 128], width: 256, depth: 6, heads: 4, mlp_width: 512, drop_path: 0.1, solver: {width: 128, epochs: 8, batch_size: 64}, epochs: 280, batch_size: 1000, crop_padding: 4, flip: true, randaugment_ops: 2, mix: 0.8, skip_easy: 0, validate_every: 1, mirror: false, lr: 0.004, weight_decay: 0.15}
  own:  # A starting point for a few hundred images of your own, on a CPU.
    data: {source: folder, image_size: 64}
    split: {train: 0.8, validation: 0.2, seed: 0}
    patch_sizes: {d: 32, n: 16}
    tests: [p8, p4, p2, p1]
    models:
      plain_fc: {widths: [512, 256, 128, 64], epochs: 20, batch_size: 33, lr: 0.0003, crop_padding: 4, flip: true, randaugment_ops: 2}
      d_fc: {patch_widths: [256, 256, 128], widths: [128, 64], epochs: 20, batch_size: 33, lr: 0.0003, crop_padding: 4, flip: true}
      n_fc: {patch_widths: [256, 256, 128], widths: [128, 64], epochs: 20, batch_size: 33, lr: 0.0003, crop_padding: 4, flip: true}
      plain_cnn: {channels: [16, 32, 64], width: 256, epochs: 20, batch_size: 32, crop_padding: 4, flip: true, randaugment_ops: 2}
      d_cnn: {channels: [16, 32, 64], width: 256, epochs: 20, batch_size: 32, crop_padding: 4, flip: true}
      n_cnn: {channels: [16, 32, 64], width: 256, epochs: 20, batch_size: 32, crop_padding: 4, flip: true}
      plain_attention: {token_size: 8, width: 64, depth: 2, heads: 2, mlp_width: 128, epochs: 30, batch_size: 33, lr: 0.0006, crop_padding: 4, flip: true, randaugment_ops: 2}
      d_attention: {channels: 24, width: 96, depth: 2, heads: 2, mlp_width: 256, dropout: 0.1, attention_dropout: 0.1, epochs: 30, batch_size: 33, lr: 0.0006, crop_padding: 4, flip: true}
      n_attention: {channels: 16, width: 64, depth: 2, heads: 2, mlp_width: 128, dropout: 0.1, attention_dropout: 0.1, epochs: 30, batch_size: 33, lr: 0.0006, crop_padding: 4, flip: true}
      tuned_plain_fc: {token_size: 8, width: 64, depth: 4, token_mlp_width: 64, mlp_width: 128, drop_path: 0.1, epochs: 10, batch_size: 32, crop_padding: 4, flip: true, randaugment_ops: 2, mix: 0.5, skip_easy: 0, validate_every: 1, mirror: false, lr: 0.004, weight_decay: 0.2}
      tuned_d_fc: {token_size: 8, width: 64, depth: 4, token_mlp_width: 64, mlp_width: 128, drop_path: 0.1, solver: {width: 128, epochs: 40, batch_size: 8}, epochs: 10, batch_size: 32, crop_padding: 4, flip: true, randaugment_ops: 2, mix: 0.5, skip_easy: 0, validate_every: 1, mirror: false, lr: 0.004, weight_decay: 0.2}
      tuned_n_fc: {token_size: 8, width: 64, depth: 4, token_mlp_width: 64, mlp_width: 128, drop_path: 0.1, solver: {width: 128, epochs: 40, batch_size: 8}, epochs: 10, batch_size: 32, crop_padding: 4, flip: true, randaugment_ops: 2, mix: 0.5, skip_easy: 0, validate_every: 1, mirror: false, lr: 0.004, weight_decay: 0.2}
      tuned_plain_cnn: {channels: [32, 64, 96, 128], convolutions: 2, epochs: 5, batch_size: 32, crop_padding: 4, flip: alternate, cutout: 12, skip_easy: 0, validate_every: 1, mirror: false, small: 0, lr: 0.24}
      tuned_d_cnn: {channels: [32, 64, 96, 128], convolutions: 2, solver: {width: 128, epochs: 40, batch_size: 8}, epochs: 5, batch_size: 32, crop_padding: 4, flip: alternate, cutout: 12, skip_easy: 0, validate_every: 1, mirror: false, small: 0, lr: 0.24}
      tuned_n_cnn: {channels: [32, 64, 96, 128], convolutions: 2, solver: {width: 128, epochs: 40, batch_size: 8}, epochs: 5, batch_size: 32, crop_padding: 4, flip: alternate, cutout: 12, skip_easy: 0, validate_every: 1, mirror: false, small: 0, lr: 0.24}
      tuned_p4_cnn: {channels: [32, 64, 96, 128], convolutions: 2, solver: {width: 128, epochs: 40, batch_size: 8}, epochs: 5, batch_size: 32, crop_padding: 4, flip: alternate, cutout: 12, skip_easy: 0, validate_every: 1, mirror: false, small: 0, lr: 0.24}
      tuned_plain_attention: {channels: [16, 32], width: 64, depth: 2, heads: 2, mlp_width: 128, drop_path: 0.1, epochs: 28, batch_size: 32, crop_padding: 4, flip: true, randaugment_ops: 2, mix: 0.8, skip_easy: 0, validate_every: 1, mirror: false, lr: 0.004, weight_decay: 0.15}
      tuned_d_attention: {channels: [16, 32], width: 64, depth: 2, heads: 2, mlp_width: 128, drop_path: 0.1, solver: {width: 128, epochs: 40, batch_size: 8}, epochs: 28, batch_size: 32, crop_padding: 4, flip: true, randaugment_ops: 2, mix: 0.8, skip_easy: 0, validate_every: 1, mirror: false, lr: 0.004, weight_decay: 0.15}
      tuned_n_attention: {channels: [16, 32], width: 64, depth: 2, heads: 2, mlp_width: 128, drop_path: 0.1, solver: {width: 128, epochs: 40, batch_size: 8}, epochs: 28, batch_size: 32, crop_padding: 4, flip: true, randaugment_ops: 2, mix: 0.8, skip_easy: 0, validate_every: 1, mirror: false, lr: 0.004, weight_decay: 0.15}

models:
  # The study's nine. A copy under another name keeps `sized_as`, and with it the original's values in every profile.
  plain_fc:
    sized_as: plain_fc
    variant: plain
    network: {kind: dense, widths: auto, dropouts: [0.2, 0.2, 0.1, 0.1], patch_widths: []}
    solver: null
    epochs: auto
    batch_size: auto
    lr: auto
    weight_decay: 0.01
    label_smoothing: 0.1
    optimizer: adamw
    adam: {beta1: 0.9, beta2: 0.999}
    muon: {momentum: 0.9, steps: 5}
    schedule: {decay: cosine, warmup: 0.1, start: 0.1, end: 1e-06}
    augment: {crop_padding: auto, reflect: false, flip: auto, randaugment_ops: auto, magnitude: 9, cutout: 0, mix: 0, mixup_alpha: 0.2, shuffle: 0, shuffle_size: null}
    curriculum: null
    validate_every: 1
    mirror: false
  d_fc:
    sized_as: d_fc
    variant: d
    network: {kind: dense, patch_widths: auto, widths: auto, dropouts: [0.1, 0.1, 0.1, 0.1, 0.1]}
    solver: null
    epochs: auto
    batch_size: auto
    lr: auto
    weight_decay: 0.01
    label_smoothing: 0
    optimizer: adamw
    adam: {beta1: 0.9, beta2: 0.999}
    muon: {momentum: 0.9, steps: 5}
    schedule: {decay: cosine, warmup: 0.1, start: 0.1, end: 1e-06}
    augment: {crop_padding: auto, reflect: false, flip: auto, randaugment_ops: 0, magnitude: 9, cutout: 0, mix: 0, mixup_alpha: 0.2, shuffle: 0, shuffle_size: null}
    curriculum: null
    validate_every: 1
    mirror: false
  n_fc:
    sized_as: n_fc
    variant: n
    network: {kind: dense, patch_widths: auto, widths: auto, dropouts: [0.1, 0.1, 0.1, 0.1, 0.1]}
    solver: null
    epochs: auto
    batch_size: auto
    lr: auto
    weight_decay: 0.01
    label_smoothing: 0
    optimizer: adamw
    adam: {beta1: 0.9, beta2: 0.999}
    muon: {momentum: 0.9, steps: 5}
    schedule: {decay: cosine, warmup: 0.1, start: 0.1, end: 1e-06}
    augment: {crop_padding: auto, reflect: false, flip: auto, randaugment_ops: 0, magnitude: 9, cutout: 0, mix: 0, mixup_alpha: 0.2, shuffle: 0, shuffle_size: null}
    curriculum: null
    validate_every: 1
    mirror: false
  plain_cnn:
    sized_as: plain_cnn
    variant: plain
    network: {kind: conv, channels: auto, width: auto, dropout: 0.5}
    solver: null
    epochs: auto
    batch_size: auto
    lr: 0.01
    weight_decay: 0
    label_smoothing: 0
    optimizer: adamw
    adam: {beta1: 0.9, beta2: 0.999}
    muon: {momentum: 0.9, steps: 5}
    schedule: {decay: cosine, warmup: 0.1, start: 0.1, end: 1e-06}
    augment: {crop_padding: auto, reflect: false, flip: auto, randaugment_ops: auto, magnitude: 9, cutout: 0, mix: 0, mixup_alpha: 0.2, shuffle: 0, shuffle_size: null}
    curriculum: null
    validate_every: 1
    mirror: false
  d_cnn:
    sized_as: d_cnn
    variant: d
    network: {kind: conv, channels: auto, width: auto, dropout: 0.5}
    solver: null
    epochs: auto
    batch_size: auto
    lr: 0.01
    weight_decay: 0
    label_smoothing: 0
    optimizer: adamw
    adam: {beta1: 0.9, beta2: 0.999}
    muon: {momentum: 0.9, steps: 5}
    schedule: {decay: cosine, warmup: 0.1, start: 0.1, end: 1e-06}
    augment: {crop_padding: auto, reflect: false, flip: auto, randaugment_ops: 0, magnitude: 9, cutout: 0, mix: 0, mixup_alpha: 0.2, shuffle: 0, shuffle_size: null}
    curriculum: null
    validate_every: 1
    mirror: false
  n_cnn:
    sized_as: n_cnn
    variant: n
    network: {kind: conv, channels: auto, width: auto, dropout: 0.5}
    solver: null
    epochs: auto
    batch_size: auto
    lr: 0.01
    weight_decay: 0
    label_smoothing: 0.1  # Left open by the report, and chosen on validation accuracy.
    optimizer: adamw
    adam: {beta1: 0.9, beta2: 0.999}
    muon: {momentum: 0.9, steps: 5}
    schedule: {decay: cosine, warmup: 0.1, start: 0.1, end: 1e-06}
    augment: {crop_padding: auto, reflect: false, flip: auto, randaugment_ops: 0, magnitude: 9, cutout: 0, mix: 0, mixup_alpha: 0.2, shuffle: 0, shuffle_size: null}
    curriculum: null
    validate_every: 1
    mirror: false
  plain_attention:
    sized_as: plain_attention
    variant: plain
    network: {kind: vit, token_size: auto, width: auto, depth: auto, heads: auto, mlp_width: auto, dropout: 0.1, attention_dropout: 0.1, drop_path: 0}
    solver: null
    epochs: auto
    batch_size: auto
    lr: auto
    weight_decay: 0.05
    label_smoothing: 0.1
    optimizer: adamw
    adam: {beta1: 0.9, beta2: 0.999}
    muon: {momentum: 0.9, steps: 5}
    schedule: {decay: cosine, warmup: 0.1, start: 0.1, end: 1e-06}
    augment: {crop_padding: auto, reflect: false, flip: auto, randaugment_ops: auto, magnitude: 9, cutout: 0, mix: 0, mixup_alpha: 0.2, shuffle: 0, shuffle_size: null}
    curriculum: null
    validate_every: 1
    mirror: false
  d_attention:
    sized_as: d_attention
    variant: d
    network: {kind: set_transformer, channels: auto, width: auto, depth: auto, heads: auto, mlp_width: auto, dropout: auto, attention_dropout: auto, drop_path: 0}
    solver: null
    epochs: auto
    batch_size: auto
    lr: auto
    weight_decay: 0.02
    label_smoothing: 0.1
    optimizer: adamw
    adam: {beta1: 0.9, beta2: 0.999}
    muon: {momentum: 0.9, steps: 5}
    schedule: {decay: cosine, warmup: 0.1, start: 0.1, end: 1e-06}
    augment: {crop_padding: auto, reflect: false, flip: auto, randaugment_ops: 0, magnitude: 9, cutout: 0, mix: 0, mixup_alpha: 0.2, shuffle: 0, shuffle_size: null}
    curriculum: null
    validate_every: 1
    mirror: false
  n_attention:
    sized_as: n_attention
    variant: n
    network: {kind: set_transformer, channels: auto, width: auto, depth: auto, heads: auto, mlp_width: auto, dropout: auto, attention_dropout: auto, drop_path: 0}
    solver: null
    epochs: auto
    batch_size: auto
    lr: auto
    weight_decay: 0.02
    label_smoothing: 0.1
    optimizer: adamw
    adam: {beta1: 0.9, beta2: 0.999}
    muon: {momentum: 0.9, steps: 5}
    schedule: {decay: cosine, warmup: 0.1, start: 0.1, end: 1e-06}
    augment: {crop_padding: auto, reflect: false, flip: auto, randaugment_ops: 0, magnitude: 9, cutout: 0, mix: 0, mixup_alpha: 0.2, shuffle: 0, shuffle_size: null}
    curriculum: null
    validate_every: 1
    mirror: false

  # The tuned nine. Their d and n variants reassemble the image, then classify it.
  tuned_plain_fc:
    sized_as: tuned_plain_fc
    variant: plain
    network: {kind: mixer, token_size: auto, width: auto, depth: auto, token_mlp_width: auto, mlp_width: auto, drop_path: auto}
    solver: null
    epochs: auto
    batch_size: auto
    lr: auto
    weight_decay: auto
    label_smoothing: 0.1
    optimizer: muon
    adam: {beta1: 0.9, beta2: 0.999}
    muon: {momentum: 0.9, steps: 5}
    schedule: {decay: linear, warmup: 0.05, start: 0, end: 0}
    augment: {crop_padding: auto, reflect: true, flip: auto, randaugment_ops: auto, magnitude: 9, cutout: 0, mix: auto, mixup_alpha: 0.2, shuffle: 0, shuffle_size: null}
    curriculum: {small: 0, small_scale: 1, skip_easy: auto, skip_after: 0.2}
    validate_every: auto
    mirror: auto
  tuned_d_fc:
    sized_as: tuned_d_fc
    variant: d
    network: {kind: mixer, token_size: auto, width: auto, depth: auto, token_mlp_width: auto, mlp_width: auto, drop_path: auto}
    solver: {width: auto, repairs: 1, epochs: auto, batch_size: auto, lr: 0.01, weight_decay: 0.05, optimizer: muon}
    epochs: auto
    batch_size: auto
    lr: auto
    weight_decay: auto
    label_smoothing: 0.1
    optimizer: muon
    adam: {beta1: 0.9, beta2: 0.999}
    muon: {momentum: 0.9, steps: 5}
    schedule: {decay: linear, warmup: 0.05, start: 0, end: 0}
    augment: {crop_padding: auto, reflect: true, flip: auto, randaugment_ops: auto, magnitude: 9, cutout: 0, mix: auto, mixup_alpha: 0.2, shuffle: 0, shuffle_size: null}
    curriculum: {small: 0, small_scale: 1, skip_easy: auto, skip_after: 0.2}
    validate_every: auto
    mirror: auto
  tuned_n_fc:
    sized_as: tuned_n_fc
    variant: n
    network: {kind: mixer, token_size: auto, width: auto, depth: auto, token_mlp_width: auto, mlp_width: auto, drop_path: auto}
    solver: {width: auto, repairs: 1, epochs: auto, batch_size: auto, lr: 0.01, weight_decay: 0.05, optimizer: muon}
    epochs: auto
    batch_size: auto
    lr: auto
    weight_decay: auto
    label_smoothing: 0.1
    optimizer: muon
    adam: {beta1: 0.9, beta2: 0.999}
    muon: {momentum: 0.9, steps: 5}
    schedule: {decay: linear, warmup: 0.05, start: 0, end: 0}
    augment: {crop_padding: auto, reflect: true, flip: auto, randaugment_ops: auto, magnitude: 9, cutout: 0, mix: auto, mixup_alpha: 0.2, shuffle: 0, shuffle_size: null}
    curriculum: {small: 0, small_scale: 1, skip_easy: auto, skip_after: 0.2}
    validate_every: auto
    mirror: auto
  tuned_plain_cnn:
    sized_as: tuned_plain_cnn
    variant: plain
    network: {kind: airbench, channels: auto, convolutions: auto}
    solver: null
    epochs: auto
    batch_size: auto
    lr: auto
    weight_decay: 2e-06
    label_smoothing: 0.2
    optimizer: airbench
    adam: {beta1: 0.9, beta2: 0.999}
    muon: {momentum: 0.6, steps: 3}
    schedule: {decay: linear, warmup: 0, start: 0, end: 0}
    augment: {crop_padding: auto, reflect: true, flip: auto, randaugment_ops: 0, magnitude: 9, cutout: auto, mix: 0, mixup_alpha: 0.2, shuffle: 0, shuffle_size: null}
    curriculum: {small: auto, small_scale: 0.78, skip_easy: auto, skip_after: 0.2}
    validate_every: auto
    mirror: auto
  tuned_d_cnn:
    sized_as: tuned_d_cnn
    variant: d
    network: {kind: airbench, channels: auto, convolutions: auto}
    solver: {width: auto, repairs: 1, epochs: auto, batch_size: auto, lr: 0.01, weight_decay: 0.05, optimizer: muon}
    epochs: auto
    batch_size: auto
    lr: auto
    weight_decay: 2e-06
    label_smoothing: 0.2
    optimizer: airbench
    adam: {beta1: 0.9, beta2: 0.999}
    muon: {momentum: 0.6, steps: 3}
    schedule: {decay: linear, warmup: 0, start: 0, end: 0}
    augment: {crop_padding: auto, reflect: true, flip: auto, randaugment_ops: 0, magnitude: 9, cutout: auto, mix: 0, mixup_alpha: 0.2, shuffle: 0, shuffle_size: null}
    curriculum: {small: auto, small_scale: 0.78, skip_easy: auto, skip_after: 0.2}
    validate_every: auto
    mirror: auto
  tuned_n_cnn:
    sized_as: tuned_n_cnn
    variant: n
    network: {kind: airbench, channels: auto, convolutions: auto}
    solver: {width: auto, repairs: 1, epochs: auto, batch_size: auto, lr: 0.01, weight_decay: 0.05, optimizer: muon}
    epochs: auto
    batch_size: auto
    lr: auto
    weight_decay: 2e-06
    label_smoothing: 0.2
    optimizer: airbench
    adam: {beta1: 0.9, beta2: 0.999}
    muon: {momentum: 0.6, steps: 3}
    schedule: {decay: linear, warmup: 0, start: 0, end: 0}
    augment: {crop_padding: auto, reflect: true, flip: auto, randaugment_ops: 0, magnitude: 9, cutout: auto, mix: 0, mixup_alpha: 0.2, shuffle: 0, shuffle_size: null}
    curriculum: {small: auto, small_scale: 0.78, skip_easy: auto, skip_after: 0.2}
    validate_every: auto
    mirror: auto
  tuned_plain_attention:
    sized_as: tuned_plain_attention
    variant: plain
    network: {kind: compact_transformer, channels: auto, width: auto, depth: auto, heads: auto, mlp_width: auto, drop_path: auto, dropout: 0, attention_dropout: 0}
    solver: null
    epochs: auto
    batch_size: auto
    lr: auto
    weight_decay: auto
    label_smoothing: 0.1
    optimizer: muon
    adam: {beta1: 0.9, beta2: 0.999}
    muon: {momentum: 0.9, steps: 5}
    schedule: {decay: linear, warmup: 0.05, start: 0, end: 0}
    augment: {crop_padding: auto, reflect: true, flip: auto, randaugment_ops: auto, magnitude: 9, cutout: 0, mix: auto, mixup_alpha: 0.2, shuffle: 0, shuffle_size: null}
    curriculum: {small: 0, small_scale: 1, skip_easy: auto, skip_after: 0.2}
    validate_every: auto
    mirror: auto
  tuned_d_attention:
    sized_as: tuned_d_attention
    variant: d
    network: {kind: compact_transformer, channels: auto, width: auto, depth: auto, heads: auto, mlp_width: auto, drop_path: auto, dropout: 0, attention_dropout: 0}
    solver: {width: auto, repairs: 1, epochs: auto, batch_size: auto, lr: 0.01, weight_decay: 0.05, optimizer: muon}
    epochs: auto
    batch_size: auto
    lr: auto
    weight_decay: auto
    label_smoothing: 0.1
    optimizer: muon
    adam: {beta1: 0.9, beta2: 0.999}
    muon: {momentum: 0.9, steps: 5}
    schedule: {decay: linear, warmup: 0.05, start: 0, end: 0}
    augment: {crop_padding: auto, reflect: true, flip: auto, randaugment_ops: auto, magnitude: 9, cutout: 0, mix: auto, mixup_alpha: 0.2, shuffle: 0, shuffle_size: null}
    curriculum: {small: 0, small_scale: 1, skip_easy: auto, skip_after: 0.2}
    validate_every: auto
    mirror: auto
  tuned_n_attention:
    sized_as: tuned_n_attention
    variant: n
    network: {kind: compact_transformer, channels: auto, width: auto, depth: auto, heads: auto, mlp_width: auto, drop_path: auto, dropout: 0, attention_dropout: 0}
    solver: {width: auto, repairs: 1, epochs: auto, batch_size: auto, lr: 0.01, weight_decay: 0.05, optimizer: muon}
    epochs: auto
    batch_size: auto
    lr: auto
    weight_decay: auto
    label_smoothing: 0.1
    optimizer: muon
    adam: {beta1: 0.9, beta2: 0.999}
    muon: {momentum: 0.9, steps: 5}
    schedule: {decay: linear, warmup: 0.05, start: 0, end: 0}
    augment: {crop_padding: auto, reflect: true, flip: auto, randaugment_ops: auto, magnitude: 9, cutout: 0, mix: auto, mixup_alpha: 0.2, shuffle: 0, shuffle_size: null}
    curriculum: {small: 0, small_scale: 1, skip_easy: auto, skip_after: 0.2}
    validate_every: auto
    mirror: auto

  # plain_cnn, trained on shuffled images. It shows how near learning comes to immunity.
  shuffled_cnn:
    sized_as: plain_cnn
    variant: plain
    network: {kind: conv, channels: auto, width: auto, dropout: 0.5}
    solver: null
    epochs: auto
    batch_size: auto
    lr: 0.01
    weight_decay: 0
    label_smoothing: 0
    optimizer: adamw
    adam: {beta1: 0.9, beta2: 0.999}
    muon: {momentum: 0.9, steps: 5}
    schedule: {decay: cosine, warmup: 0.1, start: 0.1, end: 1e-06}
    augment: {crop_padding: auto, reflect: false, flip: auto, randaugment_ops: auto, magnitude: 9, cutout: 0, mix: 0, mixup_alpha: 0.2, shuffle: 1, shuffle_size: null}
    curriculum: null
    validate_every: 1
    mirror: false

  # tuned_n_cnn, immune to shuffles of 4×4 patches and so to all coarser ones.
  tuned_p4_cnn:
    sized_as: tuned_p4_cnn
    variant: p4
    network: {kind: airbench, channels: auto, convolutions: auto}
    solver: {width: auto, repairs: 4, epochs: auto, batch_size: auto, lr: 0.01, weight_decay: 0.05, optimizer: muon}
    epochs: auto
    batch_size: auto
    lr: auto
    weight_decay: 2e-06
    label_smoothing: 0.2
    optimizer: airbench
    adam: {beta1: 0.9, beta2: 0.999}
    muon: {momentum: 0.6, steps: 3}
    schedule: {decay: linear, warmup: 0, start: 0, end: 0}
    augment: {crop_padding: auto, reflect: true, flip: auto, randaugment_ops: 0, magnitude: 9, cutout: auto, mix: 0, mixup_alpha: 0.2, shuffle: 0, shuffle_size: null}
    curriculum: {small: auto, small_scale: 0.78, skip_easy: auto, skip_after: 0.2}
    validate_every: auto
    mirror: auto
