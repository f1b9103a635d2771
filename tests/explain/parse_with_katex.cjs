// Reads a JSON list of formulas, and prints a JSON list of KaTeX's objections to them.
const katex = require(process.argv[2]);
const formulas = JSON.parse(require("fs").readFileSync(0, "utf8"));
const errors = formulas.flatMap((formula) => {
  const macros = { "\\upstream": "\\textcolor{orange}{#1}", "\\local": "\\textcolor{blue}{#1}" };
  try {
    katex.renderToString(formula, { strict: "error", displayMode: true, output: "mathml", macros });
    return [];
  } catch (error) {
    return [`${error.message} in ${formula}`];
  }
});
console.log(JSON.stringify(errors));
