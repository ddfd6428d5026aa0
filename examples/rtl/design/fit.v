// Fits a signed number to OUT_BITS, which is at most IN_BITS.
module fit #(
    parameter IN_BITS  = 33,
    parameter OUT_BITS = 32,
    parameter SATURATE = 1    // 0 wraps
) (
    input  wire [ IN_BITS-1:0] wide,
    output wire [OUT_BITS-1:0] fitted
);
  // A number fits if the bits that it loses all repeat the sign that it keeps.
  wire [IN_BITS-OUT_BITS:0] top = wide[IN_BITS-1:OUT_BITS-1];
  wire fits = &top || ~|top;

  localparam [OUT_BITS-1:0] LEAST = {1'b1, {(OUT_BITS - 1) {1'b0}}};
  wire [OUT_BITS-1:0] limit = wide[IN_BITS-1] ? LEAST : ~LEAST;

  assign fitted = SATURATE != 0 && !fits ? limit : wide[OUT_BITS-1:0];
endmodule
