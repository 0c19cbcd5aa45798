const globals = require('globals');

module.exports = [
  require('@eslint/js').configs.recommended,
  { files: ['page.js'], languageOptions: { globals: globals.browser } },
  // JSON escapes control characters, so the peer must match them.
  { files: ['peer.cjs'], languageOptions: { globals: globals.node }, rules: { 'no-control-regex': 'off' } },
];
