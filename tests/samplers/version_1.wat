;; A program written for version 1 of the interface. It must keep working, so never edit it.
;; It logs what it is shown, in hex, a line a step. Then it uses each op once.
(module
  (memory (export "memory") 1)
  (data (i32.const 16) "0123456789abcdef")
  (data (i32.const 32) "\41\00\00\00\42\00\00\00")
  (data (i32.const 48) " the")
  (global $ctx (mut i32) (i32.const 0))

  ;; The block is not aligned, which the host must put right.
  (func (export "sampler_v1_alloc") (param $bytes i32) (result i32)
    (drop (memory.grow (i32.add (i32.shr_u (local.get $bytes) (i32.const 16)) (i32.const 2))))
    (i32.const 65539))

  (func $field (param $offset i32) (result i32)
    (i32.load (i32.add (global.get $ctx) (local.get $offset))))

  (func $char (param $char i32)
    (i32.store8 offset=1024 (call $field (i32.const 76)) (local.get $char))
    (i32.store offset=76 (global.get $ctx) (i32.add (call $field (i32.const 76)) (i32.const 1))))

  (func $dump (param $at i32) (param $bytes i32)
    (block (loop
      (br_if 1 (i32.eqz (local.get $bytes)))
      (call $char (i32.load8_u offset=16 (i32.shr_u (i32.load8_u (local.get $at)) (i32.const 4))))
      (call $char (i32.load8_u offset=16 (i32.and (i32.load8_u (local.get $at)) (i32.const 15))))
      (local.set $at (i32.add (local.get $at) (i32.const 1)))
      (local.set $bytes (i32.sub (local.get $bytes) (i32.const 1)))
      (br 0)))
    (call $char (i32.const 32)))

  (func $words (param $at i32) (param $count i32)
    (call $dump (local.get $at) (i32.shl (local.get $count) (i32.const 2))))

  (func (export "sampler_v1_step") (param $ctx i32)
    (local $row i32) (local $next i32) (local $step i32) (local $start i32)
    (global.set $ctx (local.get $ctx))
    (local.set $step (i32.load offset=52 (local.get $ctx)))
    (local.set $row (i32.load offset=60 (local.get $ctx)))
    (local.set $next (i32.load offset=68 (local.get $ctx)))
    (i32.store offset=80 (local.get $ctx) (i32.const 1024))

    ;; Ctx, eos, prompt, args, the bytes of token 300.
    (call $dump (local.get $ctx) (i32.const 76))
    (call $words (i32.load offset=12 (local.get $ctx)) (i32.load offset=8 (local.get $ctx)))
    (call $words (i32.load offset=32 (local.get $ctx)) (i32.load offset=28 (local.get $ctx)))
    (call $dump (i32.load offset=40 (local.get $ctx)) (i32.load offset=36 (local.get $ctx)))
    (local.set $start (i32.load offset=1200 (i32.load offset=44 (local.get $ctx))))
    (call $dump
      (i32.add (i32.load offset=48 (local.get $ctx)) (local.get $start))
      (i32.sub (i32.load offset=1204 (i32.load offset=44 (local.get $ctx))) (local.get $start)))
    ;; The first Row, its tokens, its logit of token 65 if it has one, and the first Next.
    (call $dump (local.get $row) (i32.const 28))
    (call $words (i32.load offset=4 (local.get $row)) (i32.load (local.get $row)))
    (call $words
      (i32.add (i32.load offset=8 (local.get $row)) (i32.const 260))
      (i32.eqz (i32.load offset=12 (local.get $row))))
    (call $dump (local.get $next) (i32.const 28))
    (call $char (i32.const 10))

    ;; Step 0: TOKENS 65 and 66, with a score and a tag.
    (if (i32.eq (local.get $step) (i32.const 0)) (then
      (i32.store offset=4 (local.get $next) (i32.const 1))
      (i32.store offset=12 (local.get $next) (i32.const 2))
      (i32.store offset=16 (local.get $next) (i32.const 32))
      (f32.store offset=20 (local.get $next) (f32.const 1.5))
      (i32.store offset=24 (local.get $next) (i32.const 0xfeedface))
      (i32.store offset=72 (local.get $ctx) (i32.const 2))))
    ;; Step 1: back 1, then TEXT " the".
    (if (i32.eq (local.get $step) (i32.const 1)) (then
      (i32.store offset=4 (local.get $next) (i32.const 2))
      (i32.store offset=8 (local.get $next) (i32.const 1))
      (i32.store offset=12 (local.get $next) (i32.const 4))
      (i32.store offset=16 (local.get $next) (i32.const 48))))
    ;; Step 2: SAMPLE, with token 70 made certain. Step 3: EMIT, as the host proposes.
    (if (i32.eq (local.get $step) (i32.const 2)) (then
      (f32.store offset=280 (i32.load offset=8 (local.get $row)) (f32.const 1000))))
    ;; The result is the step's digit.
    (i32.store offset=84 (local.get $ctx) (i32.const 1))
    (i32.store offset=88 (local.get $ctx) (i32.add (i32.const 16) (local.get $step)))))
