// An int8 MAC that keeps its own saturating accumulator. It multiplies in one cycle and adds in the next, so a pair
// of operands shows in `sum` two cycles after it was presented.
module pipelined_mac #(
    parameter int BITS = 24  // the accumulator's width, at least 16
) (
    input  logic                   clk,
    input  logic                   rst_n,
    input  logic                   en,
    input  logic                   load,   // the sum takes the value of `bias`
    input  logic signed [     7:0] x,
    input  logic signed [     7:0] w,
    input  logic signed [BITS-1:0] bias,
    output logic signed [BITS-1:0] sum
);
  logic signed [15:0] product;
  logic signed [BITS:0] wide;
  logic signed [BITS-1:0] limit;

  assign wide  = sum + product;
  assign limit = {wide[BITS], {(BITS - 1) {~wide[BITS]}}};

  always_ff @(posedge clk or negedge rst_n) begin
    if (!rst_n) begin
      product <= '0;
      sum <= '0;
    end else if (en) begin
      product <= x * w;
      if (load) sum <= bias;
      else if (wide[BITS] != wide[BITS-1]) sum <= limit;
      else sum <= wide[BITS-1:0];
    end
  end
endmodule
