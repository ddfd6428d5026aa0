# hwsim run digits-resnet --hw examples/pe/pipelined_mac.yaml
base: int8
name: pipelined-mac
array: {dataflow: os}
accumulator: {bits: 24}
pe:
  verilog: [pipelined_mac.sv]
  top: pipelined_mac
  ports: {a: x, b: w, acc: bias, out: sum, clock: clk, reset_n: rst_n, enable: en, load: load}
  parameters: {BITS: 24}
  latency: 2
