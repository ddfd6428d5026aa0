# hwsim run digits-resnet --hw examples/pe/lower_or.yaml
base: int8
name: lower-or
accumulator: {bits: 24}
pe:
  verilog: [lower_or.sv]
  top: lower_or
  ports: {a: x, b: w, acc: sum_i, out: sum_o}
  parameters: {LOW: 4}
