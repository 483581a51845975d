# The layers of the programs in this folder.
defaults: {n: 2, c: 32, size: 16x16}
problems:
  - {name: body, k: 32, filter: 3, pad: 1, dtype: tf32, layout: nchw}
  - {name: frame, k: 32, filter: 3, pad: 1, dtype: tf32, view: {y: {device_offset: true}}}
  - name: quantised
    k: 32
    filter: 3
    pad: 1
    dtype: tf32
    out_dtype: uint8
    epilogue: {expr: "4 * user.sawtooth(acc, scalar.period) + 128"}
    view: {y: {channels: 96, channel_offset: 32}}
  - {name: any, k: 32, filter: 3, pad: 1, dtype: tf32, dynamic: all}
  - {name: blur, groups: depthwise, filter: 3, pad: 1, dtype: fp32, layout: nchw, dynamic: [n, size, channels, filter, pad]}
