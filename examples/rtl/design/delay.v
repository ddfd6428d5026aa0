// A shift register. With 0 cycles it is a wire.
module delay #(
    parameter BITS   = 8,
    parameter CYCLES = 1
) (
    input  wire            clk,
    input  wire            reset,
    input  wire [BITS-1:0] now,
    output wire [BITS-1:0] later
);
  generate
    if (CYCLES == 0) begin : none
      assign later = now;
    end else begin : some
      reg  [    CYCLES*BITS-1:0] held;
      wire [(CYCLES+1)*BITS-1:0] line = {held, now};
      always @(posedge clk) held <= reset ? 0 : line[CYCLES*BITS-1:0];
      assign later = held[(CYCLES-1)*BITS+:BITS];
    end
  endgenerate
endmodule
