// y = clamp(round(x * multiplier / 2^shift) + zero_point, low, high), for a shift from -16 to 62.
module requantizer #(
    parameter            ACC_BITS    = 32,
    parameter            OUTPUT_BITS = 8,
    parameter [8*12-1:0] ROUNDING    = "nearest_even"
) (
    input  wire signed [   ACC_BITS-1:0] x,
    input  wire signed [           31:0] multiplier,
    input  wire signed [            7:0] shift,
    input  wire signed [  OUTPUT_BITS:0] zero_point,  // these three have a bit to spare, for unsigned outputs
    input  wire signed [  OUTPUT_BITS:0] low,
    input  wire signed [  OUTPUT_BITS:0] high,
    output wire        [OUTPUT_BITS-1:0] y
);
  localparam signed [7:0] FRACTION_BITS = 62;
  localparam WHOLE_BITS = ACC_BITS + 32 + 16;

  // Every operand from here on is signed, and is meant to be sign-extended.
  /* verilator lint_off WIDTH */
  wire signed [ACC_BITS+31:0] product = x * multiplier;

  // With the binary point held still, every shift goes left, and no bit is lost before the rounding.
  wire [6:0] distance = FRACTION_BITS - shift;
  wire signed [WHOLE_BITS+FRACTION_BITS-1:0] scaled = product <<< distance;

  wire signed [WHOLE_BITS-1:0] floor = scaled[FRACTION_BITS+:WHOLE_BITS];
  wire half = scaled[FRACTION_BITS-1];
  wire sticky = |scaled[FRACTION_BITS-2:0];
  wire negative = floor[WHOLE_BITS-1];

  wire round_up =
      ROUNDING == "nearest_even" ? half && (sticky || floor[0]) :
      ROUNDING == "nearest_away" ? half && (sticky || !negative) :
      ROUNDING == "nearest_up"   ? half :
      ROUNDING == "toward_zero"  ? (half || sticky) && negative :
      ROUNDING == "ceil"         ? half || sticky :
      ROUNDING == "odd"          ? (half || sticky) && !floor[0] :
      ROUNDING == "floor"        ? 1'b0 : 1'bx;

  wire signed [WHOLE_BITS-1:0] code = floor + $signed({1'b0, round_up}) + zero_point;
  assign y = code < low ? low : code > high ? high : code;
  /* verilator lint_on WIDTH */
endmodule
