// An int8 multiplier with a lower-OR adder (Mahdiani et al., 2010). The low bits of the sum and of the product are
// ORed, which shortens the carry chain. The high bits are added with no carry in, and wrap.
module lower_or #(
    parameter int LOW = 4  // the number of bits that are ORed; 0 makes the adder exact
) (
    input  logic signed [ 7:0] x,
    input  logic signed [ 7:0] w,
    input  logic        [23:0] sum_i,
    output logic        [23:0] sum_o
);
  localparam logic [23:0] LOW_MASK = (1 << LOW) - 1;

  logic signed [23:0] product;
  logic [23:0] high, low;

  assign product = x * w;
  assign high = (sum_i & ~LOW_MASK) + (product & ~LOW_MASK);
  assign low = (sum_i | product) & LOW_MASK;
  assign sum_o = high | low;
endmodule
