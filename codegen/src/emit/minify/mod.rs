//! Makes linked JavaScript small. `const area = width * height; // pixels` becomes `let e=width*height;`.
//!
//! It works on tokens and their brackets, and has no full parser. So it is only for diffc's own modules, and the
//! tests check what it assumes of them.

mod names;
mod scopes;
mod syntax;
mod tokens;

use tokens::{Tokens, is_word};

/// Files of linked code without comments and layout, and with short names. The top-level variables that are `kept` stay
/// as they are, and so does every property that is not `internal`. The others get one name in all the files, which can
/// thus hand each other objects.
pub(super) fn minify<const N: usize>(files: [&str; N], kept: &[&str], internal: &[&str]) -> [String; N] {
    let all = files.join("\n");
    let properties = names::name_properties(&Tokens::read(&all), internal);
    files.map(|code| {
        let code = join(&syntax::inline_constants(&Tokens::read(code), kept));
        let code = join(&syntax::hoist_functions(&Tokens::read(&code)));
        let code = join(&names::shorten(&Tokens::read(&code), kept, &properties));
        let code = join(&syntax::unwrap_blocks(&Tokens::read(&code)));
        let code = join(&syntax::tighten(&Tokens::read(&code)));
        join(&syntax::unify_quotes(&Tokens::read(&code)))
    })
}

/// The formatter ends every statement with a semicolon, so no line break has a meaning.
fn join(texts: &[String]) -> String {
    let mut code = String::new();
    for text in texts {
        let would_join_words = code.ends_with(is_word) && text.starts_with(is_word);
        let would_join_signs = code.ends_with(['+', '-']) && text.starts_with(['+', '-']);
        if would_join_words || would_join_signs {
            code.push(' ');
        }
        code += text;
    }
    code
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(cases: &[(&str, &str)]) {
        for (code, expected) in cases {
            assert_eq!(minify([code], &["kept"], &["inner"]), [*expected], "{code}");
        }
    }

    #[test]
    fn layout_goes_and_literals_stay() {
        check(&[
            ("x = b - -c + d++ / 2.5; // gone\n", "x=b- -c+d++/2.5;"),
            (r#"return f("a , \" b", /[/"] +/g , /* gone */ c,) ;"#, r#"return f(`a , \" b`,/[/"] +/g,c);"#),
            (r#"f({ "a": x ? "b" : "${c}" }, import("d"));"#, r#"f({"a":x?`b`:"${c}"},import("d"));"#),
            ("x = `${a + `} ${b}`} of ${{ c: 1 }.c}` + y;", "x=`${a+`} ${b}`} of ${{c:1}.c}`+y;"),
            ("if (x) {\n  const y = [1, 2,];\n}", "if(x){let e=[1,2]}"),
            ("f(true, x.true, { true: false });", "f(!0,x.true,{true:!1});"),
            ("x = y === undefined ? 0.5 : 10.5;", "x=y===void 0?.5:10.5;"),
            ("x = [1, ,];", "x=[1,,];"),
            ("f(() => 1, async (one) => one, (one = 1) => one);", "f(()=>1,async e=>e,(e=1)=>e);"),
        ]);
    }

    #[test]
    fn a_variable_is_shortened_unless_it_is_kept_and_a_key_never_is() {
        check(&[
            ("let long = x; long(...long, `long ${long}`, x.long);", "let l=x;l(...l,`long ${l}`,x.long);"),
            ("let kept = { kept };", "let kept={kept};"),
            ("let long = { long, x: { long: x ? long : 1 } };", "let l={long:l,x:{long:x?l:1}};"),
            (
                "f(({ one = 1, two: [three], [x]: four, ...rest }) => 0);",
                "f(({one:e=1,two:[t],[x]:s,...n})=>0);",
            ),
            ("let long = class { long; x() {} long = long; };", "let l=class{long;x(){}long=l};"),
            (
                "class Long extends X { static async long(long) {} }",
                "class l extends X{static async long(e){}}",
            ),
            (
                "let long = { get long() { long; }, async long() {} };",
                "let l={get long(){l},async long(){}};",
            ),
            ("switch (x) { case 1: { let long; long = 1; } }", "switch(x){case 1:{let e;e=1}}"),
        ]);
    }

    #[test]
    fn a_name_is_used_again_only_where_that_hides_nothing() {
        check(&[
            ("f((one) => g((two) => two, (three) => one + three));", "f(e=>g(e=>e,t=>e+t));"),
            ("f((unused) => { const one = 1; });", "f(e=>{let t=1});"),
            ("try {} catch (error) { const one = 1; }", "try{}catch(e){let t=1}"),
            ("f((one) => { g(() => later); let later = (one) => one; });", "f(e=>{g(()=>t);let t=e=>e});"),
            ("for (const one of x) for (const two of one) f(one);", "for(let e of x)for(let t of e)f(e);"),
            ("f((one) => e + one);", "f(t=>e+t);"),
            ("f((gu) => /x/gu.test(gu));", "f(e=>/x/gu.test(e));"),
        ]);
    }

    #[test]
    fn a_global_keeps_its_name() {
        check(&[
            ("if (fetch) { g(caches, [crypto]); }", "if(fetch)g(caches,[crypto]);"),
            (
                "f((one = [crypto, fetch], { two = caches }) => 0);",
                "f((e=[crypto,fetch],{two:t=caches})=>0);",
            ),
            ("f((fetch) => fetch, fetch);", "f(e=>e,fetch);"),
            ("{ let fetch; } fetch;", "{let e}fetch;"),
        ]);
    }

    #[test]
    fn only_private_and_internal_members_are_shortened() {
        check(&[
            ("x = class { #one; #two() { this.#one; } };", "x=class{#e;#t(){this.#e}};"),
            ("x = { inner: x?.inner, outer: x.outer, inner() {} };", "x={e:x?.e,outer:x.outer,e(){}};"),
            ("f(({ inner }, other) => ({ inner, e: other }));", "f(({t:e},t)=>({t:e,e:t}));"),
        ]);
    }

    #[test]
    fn a_constant_is_inlined_only_where_it_is_one_operand() {
        check(&[
            ("const ONE = 1.5; const TEXT = \"t\"; f(ONE, TEXT, x.ONE);", "f(1.5,`t`,x.ONE);"),
            ("const SIZE = 8 << 20; f(1 + SIZE);", "f(1+(8<<20));"),
            ("const ONE = 1; f({ ONE });", "let l=1;f({ONE:l});"),
            ("const ONE = 1; ONE.toFixed();", "let l=1;l.toFixed();"),
            ("const ONE = 1; f((ONE) => ONE);", "let l=1;f(l=>l);"),
            ("const LIST = [1]; const TWICE = 2 * x; f(LIST, TWICE);", "let l=[1],c=2*x;f(l,c);"),
            ("let count = 0; count++;", "let l=0;l++;"),
        ]);
    }

    #[test]
    fn a_block_of_one_statement_loses_its_braces_where_that_changes_nothing() {
        check(&[
            ("if (x) { f(); } else { g({}); } h();", "if(x)f();else g({});h();"),
            ("while (x) { if (y) { f(); } }", "while(x){if(y)f()}"),
            ("if (x) { if (y) f(); } else g();", "if(x){if(y)f()}else g();"),
            ("if (x) { f(); g(); }", "if(x){f();g()}"),
            ("x = { f(y) { g(); } };", "x={f(e){g()}};"),
            ("try { f(); } catch (y) { g(); }", "try{f()}catch(e){g()}"),
            (
                "f(() => { return 1; }, () => { return { x }; }, () => { return; });",
                "f(()=>1,()=>({x}),()=>{return});",
            ),
            ("f(() => { g(); });", "f(()=>{g()});"),
            ("f(undefined, new Map(), new Map().size);", "f(void 0,new Map,new Map().size);"),
        ]);
    }

    #[test]
    fn functions_go_first_and_declarations_join() {
        check(&[
            ("let one; async function two() { one; } let three;", "let c=async()=>{l},l,u;"),
            (
                "f(); function one(two) { this; } function* three() {}",
                "function l(e){this}function*three(){}f();",
            ),
            ("x = 1; x = function () {};", "x=1;x=function(){};"),
            ("for (let one = 0; ; ) { const two = 1; let three; }", "for(let e=0;;){let e=1,t}"),
            ("if (x) f(); let one; f(); let two;", "if(x)f();let l;f();let c;"),
        ]);
    }
}
