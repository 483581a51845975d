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
    out_dtype: int8
    epilogue: {expr: "4 * user.sawtooth(acc, 37.5)"}
    view: {y: {channels: 96, channel_offset: 32}}
  - {name: blur3, groups: depthwise, filter: 3, pad: 1, dtype: fp32, layout: nchw}
  - {name: blur5, groups: depthwise, filter: 5, pad: 2, dtype: fp32, layout: nchw}
  - {name: blur7, groups: depthwise, filter: 7, pad: 3, dtype: fp32, layout: nchw}
