# Small problems that are awkward on purpose. They test answers; their times mean little.
name: edge
defaults: {n: 2}
problems:
  # Dense channels-last 2D fprop in 16 bits, which tensor-core kernels take.
  # Channels are multiples of 8 but never of 64, so every tile has a tail in both.

  # One pixel and the fewest channels: a tile that is nearly all tail.
  - {name: dense.tiny, n: 1, c: 8, size: 1, k: 8, filter: 1}
  # 429 pixels: tiles straddle rows and images, and the last is partial.
  - {name: dense.tails, n: 3, c: 72, size: 13x11, k: 40, filter: 3, pad: 1, dtype: [fp16, bf16]}
  # One pixel more than a tile of 128, and 8 channels more than a tile of 256.
  - {name: dense.one-over, n: 1, c: 136, size: 3x43, k: 264, filter: 1}
  # No two axes agree in anything, so swapping h and w cannot pass.
  - {name: dense.skew, c: 24, size: 17x23, k: 56, filter: 3x5, stride: 2x1, dilation: 1x2, pad: 1x3}
  # A filter that is one row, padded along that row only.
  - {name: dense.1x7, c: 40, size: 9x17, k: 24, filter: 1x7, pad: 0x3, dtype: bf16}
  # Four different paddings: before and after cannot be confused.
  - {name: dense.uneven, c: 16, size: 12x15, k: 72, filter: 4x2, stride: 1x3, pad: [[2, 1], [0, 3]]}
  # TensorFlow's way to stride: padding only after.
  - {name: dense.same, c: 48, size: 14, k: 88, filter: 3, stride: 2, pad: same, dtype: bf16}
  # Most taps of most outputs fall in the padding.
  - {name: dense.dilated, c: 32, size: 11x9, k: 48, filter: 3, dilation: 6x4, pad: 6x4}
  # Padding wider than the filter: border outputs see no input at all and must be zero.
  - {name: dense.wide-pad, c: 8, size: 5x6, k: 16, filter: 2, pad: 4x3}
  # A stride longer than the filter skips inputs, and leaves some over at the end.
  - {name: dense.skips, n: 5, c: 56, size: 20x23, k: 104, filter: 1x2, stride: 3x4}
  # One output pixel an image: a tile spans many images.
  - {name: dense.one-pixel, n: 131, c: 24, size: 5x3, k: 40, filter: 5x3}
  # Sums of 9,288 terms wrap a pipeline many times, and show sums kept in 16 bits.
  - {name: dense.long-sum, n: 1, c: 1032, size: 7, k: 24, filter: 3, pad: 1}
  # More tiles than a GPU has SMs, so a persistent block takes several.
  - {name: dense.many-tiles, n: 7, c: 8, size: 75x77, k: 72, filter: 3, pad: 1, dtype: bf16}

  # Channels and groups.

  # Prime extents leave no row aligned; with the stride, each phase of dgrad has different taps.
  - {name: primes, n: 3, c: 7, size: 13x11, k: 5, filter: 3x2, stride: 2x3, pad: [[1, 0], [2, 1]], op: all}
  # A stem's three channels, in channels-first order.
  - {name: stem, c: 3, size: 23x21, k: 10, filter: 7, stride: 2, pad: 3, layout: nchw, dtype: bf16}
  # Groups with different, odd numbers of input and output channels.
  - {name: grouped, c: 15, size: 9x8, k: 21, groups: 3, filter: 3, pad: 1, dtype: fp32, layout: nchw, op: all}
  # Depthwise with a multiplier: output channel k reads input channel k / 3.
  - {name: multiplier, c: 6, size: 10x9, k: 18, groups: depthwise, filter: 3, stride: 2, pad: same, op: all}

  # Geometry.

  # Inputs that no output reads: dgrad must still write their zeros.
  - {name: unread, c: 4, size: 12x13, k: 6, filter: 2, stride: 3x5, op: dgrad, dtype: fp32}
  # A filter larger than the input: its outer taps meet only padding, and their gradient is zero.
  - {name: big-filter, c: 3, size: 2x3, k: 4, filter: 7, pad: 3, op: wgrad, dtype: bf16}
  # A stride and a dilation with a common factor leave whole phases of dgrad empty.
  - {name: empty-phases, c: 5, size: 15x14, k: 3, filter: 3, stride: 4x2, dilation: 2, pad: 5, op: dgrad}
  # Sums of 19,240 terms into very few outputs, which invites split sums and atomics.
  - {name: long-wgrad, n: 13, c: 3, size: 37x40, k: 2, filter: 3, pad: 1, op: wgrad}

  # Other ranks.

  # As in sequence models: depthwise, with all the padding before.
  - {name: 1d.causal, c: 20, size: [67], groups: depthwise, filter: 4, pad: causal, layout: ncw, dtype: bf16}
  # One channel, so both layouts have the same strides; and a long, dilated filter.
  - {name: 1d.long-filter, c: 1, size: [301], k: 3, filter: 65, stride: 3, dilation: 2, dtype: fp32, op: wgrad}
  # Three axes that differ in everything.
  - name: 3d.skew
    c: 5
    size: 5x8x7
    k: 6
    filter: 2x3x1
    stride: 1x2x3
    dilation: 2x1x1
    pad: [[1, 0], [1, 2], [0, 0]]
    sweep: [{op: fprop, layout: ndhwc}, {op: dgrad, layout: ncdhw}, {op: wgrad, layout: ndhwc}]

  # Transposed.

  # Output padding on one axis only, with groups.
  - {name: up, c: 6, size: 5x7, k: 4, groups: 2, filter: 3, stride: 2, pad: 1, output_pad: 1x0, transposed: true, op: all}
  # Output padding of a whole stride, which only the dilation allows: the plain problem has negative padding.
  - {name: up.dilated, c: 3, size: [9], k: 5, filter: 3, dilation: 3, output_pad: 2, transposed: true, dtype: fp32}

  # Types.

  # Nothing on the way may be held in fp32.
  - {name: fp64, c: 9, size: 8x7, k: 5, filter: 3, pad: 1, dtype: fp64, layout: nchw}
  # Stored as fp32, but judged with the rounding of its inputs allowed for.
  - {name: tf32, c: 20, size: 9, k: 12, filter: 3, pad: 1, dtype: tf32}
  # Inputs and outputs of different widths.
  - {name: widening, c: 12, size: 7, k: 10, filter: 3, dtype: bf16, out_dtype: fp32}
  # The two 8-bit floats are alike as bytes, and easy to mistake for each other.
  - {name: fp8, c: 48, size: 7x6, k: 16, filter: 3, pad: 1, sweep: {dtype: [fp8_e4m3, fp8_e5m2]}}
  # Sums in int32 must be exact; as int8 they must saturate, not wrap.
  - {name: int8, c: 20, size: 7x6, k: 12, filter: 3, pad: 1, dtype: int8, out_dtype: [int32, int8]}
