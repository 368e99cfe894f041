// The server's errors speak of its routes and fields. The page has controls with names of their own.

const ROUTE = /\b(GET|PUT|POST|DELETE)\b/;
const CONTROLS = { max_new_tokens: "Max tokens", temperature: "Temperature", adapter_id: "the id" };

const withoutRoutes = (detail) => detail.split(/(?<=\.) (?=[A-Z])/).filter((sentence) => !ROUTE.test(sentence)).join(" ");

const withControls = (detail) =>
  detail.replace(/( - at )?`(?:\$\.)?(\w+)`/g, (whole, at, field) =>
    Object.hasOwn(CONTROLS, field) ? `${at ? " for " : ""}${CONTROLS[field]}` : whole,
  );

const CHANGED = "Someone else changed this adapter meanwhile, so nothing was done. You can try again.";

const BY_CODE = new Map(
  Object.entries({
    adapter_exists: () => CHANGED,
    version_mismatch: () => CHANGED,
    adapter_not_found: withoutRoutes,
    tag_not_found: (detail) => detail.replace(/ `.*/, ""),
    invalid_request: (detail) => withControls(withoutRoutes(detail)),
    prompt_too_long: withControls,
    no_chat_template: () => "This model has no chat template. Turn off Chat template to send the prompt as it is.",
    not_ready: withoutRoutes,
    unauthorized: () => "The server does not take this tab's key. Choose Key, above, to give another.",
    forbidden: (detail) => detail.replace("Leave out `pinned`, or ask", "Ask"),
  }),
);

export const inPageWords = (code, detail) => BY_CODE.get(code)?.(detail) || detail;
