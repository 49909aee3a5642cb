// The dialog that asks before a change is made, and then shows its outcome.

import { focusNear, h, put } from "./dom.js";
import { button, notice, prose } from "./parts.js";

export const field = (label, attributes) => h("label.field", label, h("input", { autocomplete: "off", ...attributes }));

export const reasonField = (label, attributes) =>
  field(label, { name: "reason", maxlength: 1000, autofocus: true, ...attributes });

/** `retitle(form)` gives the title anew whenever the target changes, in fields named "scope" or "names". */
export function confirm({ title, retitle, about, fields, after, onRetarget, verb, look, act, unreached, failed }) {
  const problem = h("", { role: "alert" });
  const cancel = button("", () => dialog.close(), "Cancel");
  const submit = h("button.button", { class: look }, verb);
  const heading = h("h2", { id: "dialog-title" });
  const form = h(
    "form",
    { onsubmit, oninput },
    heading,
    h("p", about),
    fields,
    problem,
    after,
    h("footer", cancel, submit),
  );
  const dialog = h("dialog", { "aria-labelledby": "dialog-title", onclose }, form);
  // The button that opened it may be gone by the time it closes.
  const around = [];
  for (let each = document.activeElement; each; each = each.parentElement) around.push(each);
  put(heading, title ?? retitle(new FormData(form)));
  document.body.append(dialog);
  dialog.showModal();

  function oninput({ target }) {
    if (!["scope", "names"].includes(target.name) || submit.disabled) return;
    put(heading, retitle(new FormData(form)));
    put(problem);
    onRetarget();
  }

  function onclose() {
    // An order that was sent can't be taken back, so its outcome must be seen.
    if (submit.disabled) return dialog.showModal();
    dialog.remove();
    focusNear(around.find((each) => each.isConnected));
  }

  async function onsubmit(event) {
    event.preventDefault();
    const focused = document.activeElement;
    submit.disabled = cancel.disabled = true;
    put(problem);
    put(submit, h("span.spinner"), "Waiting for the gateway…");
    try {
      const outcome = await act(new FormData(form));
      const done = button("solid", () => dialog.close(), "Done");
      put(dialog, h(".outcome", outcome, h("footer", done)));
      done.focus();
    } catch (error) {
      put(
        problem,
        notice(
          "bad",
          "warning",
          [400, 401, 403, 503].includes(error.status) ? unreached : failed,
          prose(error.message),
        ),
      );
    }
    submit.disabled = cancel.disabled = false;
    put(submit, verb);
    if (form.contains(focused) && form.isConnected) focused.focus();
  }
}
