// One processing element. Its weight stays; inputs pass to the right, and sums pass down.
// With OVERLAPPED, the next weight waits in a second register.
module pe #(
    parameter INPUT_BITS    = 8,
    parameter INPUT_SIGNED  = 1,
    parameter WEIGHT_BITS   = 8,
    parameter WEIGHT_SIGNED = 1,
    parameter ACC_BITS      = 32,
    parameter SATURATE      = 1,
    parameter OVERLAPPED    = 0
) (
    input  wire                          clk,
    input  wire                          load,       // it takes weight_in
    input  wire                          swap,       // the waiting weight comes into use
    input  wire        [WEIGHT_BITS-1:0] weight_in,
    output reg         [WEIGHT_BITS-1:0] weight,
    input  wire        [ INPUT_BITS-1:0] a_in,
    output reg         [ INPUT_BITS-1:0] a_out,
    input  wire signed [   ACC_BITS-1:0] sum_in,
    output reg signed  [   ACC_BITS-1:0] sum
);
  // One more bit lets the same signed multiplier take unsigned operands.
  localparam PRODUCT_BITS = INPUT_BITS + WEIGHT_BITS + 1;
  localparam EXACT_BITS = (ACC_BITS > PRODUCT_BITS ? ACC_BITS : PRODUCT_BITS) + 1;

  wire signed [INPUT_BITS:0] a = {INPUT_SIGNED != 0 && a_in[INPUT_BITS-1], a_in};
  wire signed [WEIGHT_BITS:0] b = {WEIGHT_SIGNED != 0 && weight[WEIGHT_BITS-1], weight};
  wire signed [PRODUCT_BITS-1:0] product = a * b;

  // Both are signed, so both are sign-extended.
  /* verilator lint_off WIDTH */
  wire signed [EXACT_BITS-1:0] exact = sum_in + product;
  /* verilator lint_on WIDTH */

  wire [ACC_BITS-1:0] next_sum;
  fit #(EXACT_BITS, ACC_BITS, SATURATE) fit_sum (.wide(exact), .fitted(next_sum));

  reg [WEIGHT_BITS-1:0] next_weight;

  always @(posedge clk) begin
    if (OVERLAPPED == 0) begin
      if (load) weight <= weight_in;
    end else begin
      if (load) next_weight <= weight_in;
      if (swap) weight <= next_weight;
    end
    a_out <= a_in;
    sum   <= next_sum;
  end
endmodule
