// Runs one case of `hwsim export --layout tiles` on the design, and prints PASS or FAIL.
//
// It reads the case's hex files from the working folder, and writes what the design gave, in the same order, to
// measured_accumulators.hex and measured_outputs.hex. Plusargs give the job: +groups, +n_tiles, +k_tiles, +rows,
// +bias_by_row and +cycles; and +zero_point, +low and +high if it has outputs. +trace also writes trace.csv.
module bench #(
    parameter            ROWS          = 16,
    parameter            COLS          = 16,
    parameter            INPUT_BITS    = 8,
    parameter            INPUT_SIGNED  = 1,
    parameter            WEIGHT_BITS   = 8,
    parameter            WEIGHT_SIGNED = 1,
    parameter            ACC_BITS      = 32,
    parameter            SATURATE      = 1,
    parameter            OUTPUT_BITS   = 8,
    parameter [8*12-1:0] ROUNDING      = "nearest_even",
    parameter            ROW_BITS      = 8,
    parameter            OVERLAPPED    = 0,
    parameter            BURST         = 1,
    parameter            DEPTH         = 65536            // numbers in the longest file
);
  reg clk = 0, reset = 1, start = 0;
  always #1 clk = !clk;

  integer groups, n_tiles, k_tiles, rows, bias_by_row, expected_cycles;
  reg [OUTPUT_BITS:0] zero_point = 0, low = 0, high = 0;

  reg [ INPUT_BITS-1:0] input_memory          [0:DEPTH-1];
  reg [WEIGHT_BITS-1:0] weight_memory         [0:DEPTH-1];
  reg [           63:0] bias_memory           [0:DEPTH-1];
  reg [           31:0] multiplier_memory     [0:DEPTH-1];
  reg [            7:0] shift_memory          [0:DEPTH-1];
  reg [   ACC_BITS-1:0] expected_accumulators [0:DEPTH-1];
  reg [   ACC_BITS-1:0] measured_accumulators [0:DEPTH-1];
  reg [OUTPUT_BITS-1:0] expected_outputs      [0:DEPTH-1];
  reg [OUTPUT_BITS-1:0] measured_outputs      [0:DEPTH-1];

  wire busy;
  wire [31:0] input_address, weight_address;
  wire [ROWS*INPUT_BITS-1:0] inputs;
  wire [COLS*WEIGHT_BITS-1:0] weights;
  wire [COLS*32-1:0] bias_addresses, scale_addresses, result_addresses, multipliers;
  wire [COLS*64-1:0] biases;
  wire [COLS*8-1:0] shifts;
  wire [COLS-1:0] result_valid;
  wire [COLS*ACC_BITS-1:0] accumulators;
  wire [COLS*OUTPUT_BITS-1:0] outputs;

  accelerator #(
      ROWS, COLS, INPUT_BITS, INPUT_SIGNED, WEIGHT_BITS, WEIGHT_SIGNED, ACC_BITS, SATURATE, OUTPUT_BITS, ROUNDING,
      ROW_BITS, OVERLAPPED, BURST
  ) dut (.bias_by_row(bias_by_row[0]), .*);

  integer cycles = 0;
  always @(posedge clk) if (busy) cycles <= cycles + 1;

  integer trace = 0;

  genvar r, c;
  generate
    for (r = 0; r < ROWS; r = r + 1) begin : row
      assign inputs[r*INPUT_BITS+:INPUT_BITS] = input_memory[input_address*ROWS+r];
    end

    for (c = 0; c < COLS; c = c + 1) begin : column
      assign weights[c*WEIGHT_BITS+:WEIGHT_BITS] = weight_memory[weight_address*COLS+c];
      assign biases[c*64+:64] = bias_memory[bias_addresses[c*32+:32]*COLS+c];
      assign multipliers[c*32+:32] = multiplier_memory[scale_addresses[c*32+:32]*COLS+c];
      assign shifts[c*8+:8] = shift_memory[scale_addresses[c*32+:32]*COLS+c];

      always @(posedge clk)
        if (result_valid[c]) begin
          measured_accumulators[result_addresses[c*32+:32]*COLS+c] <= accumulators[c*ACC_BITS+:ACC_BITS];
          measured_outputs[result_addresses[c*32+:32]*COLS+c] <= outputs[c*OUTPUT_BITS+:OUTPUT_BITS];
        end

      // A PE's operands and product in each cycle, and what its sum register holds once that cycle has ended.
      for (r = 0; r < ROWS; r = r + 1) begin : probe
        reg [8*100-1:0] step;
        initial begin
          wait (trace);
          forever begin
            @(posedge clk) $sformat(step, "%0d,%0d,%0d,%0d,%0d,%0d", cycles, r, c, dut.array.row[r].col[c].pe.a,
                                    dut.array.row[r].col[c].pe.b, dut.array.row[r].col[c].pe.product);
            if (busy) @(negedge clk) $fdisplay(trace, "%0s,%0d", step, dut.array.row[r].col[c].pe.sum);
          end
        end
      end
    end
  endgenerate

  reg has_outputs;
  integer tiles, results;

  task read_case;
    begin
      if (!($value$plusargs("groups=%d", groups) && $value$plusargs("n_tiles=%d", n_tiles)
            && $value$plusargs("k_tiles=%d", k_tiles) && $value$plusargs("rows=%d", rows)
            && $value$plusargs("bias_by_row=%d", bias_by_row) && $value$plusargs("cycles=%d", expected_cycles)))
        $fatal(1, "a plusarg is missing");
      has_outputs = $value$plusargs("zero_point=%d", zero_point) && $value$plusargs("low=%d", low)
          && $value$plusargs("high=%d", high);
      tiles   = groups * n_tiles;
      results = tiles * rows * COLS;

      $readmemh("inputs.hex", input_memory, 0, groups * k_tiles * rows * ROWS - 1);
      $readmemh("weights.hex", weight_memory, 0, tiles * k_tiles * ROWS * COLS - 1);
      $readmemh("bias.hex", bias_memory, 0, (bias_by_row ? results : tiles * COLS) - 1);
      $readmemh("accumulators.hex", expected_accumulators, 0, results - 1);
      if (has_outputs) begin
        $readmemh("multipliers.hex", multiplier_memory, 0, tiles * COLS - 1);
        $readmemh("shifts.hex", shift_memory, 0, tiles * COLS - 1);
        $readmemh("outputs.hex", expected_outputs, 0, results - 1);
      end
    end
  endtask

  integer i, accumulator_file, output_file, wrong_accumulators = 0, wrong_outputs = 0;

  // An x or z on either side makes == give x, so it counts as a mismatch.
  task check_and_dump;
    begin
      accumulator_file = $fopen("measured_accumulators.hex", "w");
      if (has_outputs) output_file = $fopen("measured_outputs.hex", "w");
      for (i = 0; i < results; i = i + 1) begin
        $fdisplay(accumulator_file, "%h", measured_accumulators[i]);
        wrong_accumulators += (measured_accumulators[i] == expected_accumulators[i]) !== 1'b1;
        if (has_outputs) begin
          $fdisplay(output_file, "%h", measured_outputs[i]);
          wrong_outputs += (measured_outputs[i] == expected_outputs[i]) !== 1'b1;
        end
      end
      $display("%s results=%0d wrong_accumulators=%0d wrong_outputs=%0d cycles=%0d expected_cycles=%0d",
               wrong_accumulators == 0 && wrong_outputs == 0 && cycles == expected_cycles ? "PASS" : "FAIL", results,
               wrong_accumulators, wrong_outputs, cycles, expected_cycles);
    end
  endtask

  initial begin
    read_case;
    if ($test$plusargs("trace")) begin
      trace = $fopen("trace.csv", "w");
      $fdisplay(trace, "cycle,row,col,a,b,product,sum");
    end
    @(posedge clk) {reset, start} <= 2'b01;
    @(posedge clk) start <= 0;
    // The limit ends a design that hangs.
    @(negedge clk) while (busy && cycles < 2 * expected_cycles) @(negedge clk);
    // The last sum is in its PE's register as busy falls. One more edge stores it, and nothing later is taken.
    @(negedge clk) check_and_dump;
    $finish;
  end
endmodule
